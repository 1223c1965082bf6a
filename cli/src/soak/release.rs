//! Ranks of the first release, whose own soak ranks take calls in an earlier form.

use serde::Serialize;
use serde_json::{Value, json};

use super::talk::{Call, Order, Submission};

/// A call as that release reads it. It ignores fields that it does not know.
pub fn translate(call: &Call) -> Value {
    let Call::Step { orders, prepare } = call else { return json!(call) };
    let orders: Vec<_> = orders.iter().filter_map(order).collect();
    json!({ "Step": { "orders": orders, "prepare": prepare } })
}

fn order(order: &Order) -> Option<Value> {
    Some(match order {
        Order::Send(send, _) => json!({ "Send": submission(send) }),
        Order::Receive(receive, ticket) => json!({ "Receive": [submission(receive), ticket] }),
        Order::Decline { ticket, .. } => json!({ "Decline": ticket }),
        // The instance that had the hold has been replaced.
        Order::Hold { .. } | Order::Release(_) => return None,
        Order::Issue(..) | Order::Reject(..) | Order::Abort(_) => json!(order),
    })
}

fn submission<Style: Serialize>(submission: &Submission<Style>) -> Value {
    let mut value = json!(submission);
    value["tokens"] = submission.content.tokens.into();
    value["cached"] = submission.content.cached.into();
    value
}
