//! Misuse that must not compile.
//!
//! Stable rustdoc ignores the error code, so each case also has a twin that compiles and differs
//! in its last line alone. `RUSTC_BOOTSTRAP=1 cargo test --doc misuse` checks the codes too.

macro_rules! cases {
    ($($name:ident($given:literal) { $first:literal, ok: $ok:literal, $code:ident: $bad:literal })*) => {$(
        #[doc = concat!("```\n", program!($given, $first, $ok), "\n```")]
        #[doc = concat!("```compile_fail,", stringify!($code), "\n", program!($given, $first, $bad), "\n```")]
        mod $name {}
    )*};
}

macro_rules! program {
    ($given:literal, $first:literal, $last:literal) => {
        concat!("use kvferry::*;\nfn case(", $given, ") {\n", $first, "\n", $last, "\n}")
    };
}

cases! {
    reading_before_completion("receiving: Receiving") {
        "",
        ok: "receiving.wait().unwrap().blocks().read(0, Role::Key);",
        E0599: "receiving.blocks().read(0, Role::Key);"
    }
    reading_after_a_failure("receiving: Receiving") {
        "let mut lease = receiving.wait().unwrap_err().into_blocks().unwrap();",
        ok: "lease.write(0, Role::Key, &[]);",
        E0599: "lease.read(0, Role::Key);"
    }
    reusing_a_lease_in_flight("rank: Transceiver, ticket: Ticket, mut lease: Lease, mut other: Lease") {
        "let receiving = rank.request_and_receive_async(ReceiveRequest::new(ticket, lease));",
        ok: "other.write(0, Role::Key, &[]);",
        E0382: "lease.write(0, Role::Key, &[]);"
    }
    copying_a_lease("lease: Lease, filled: Filled") {
        "",
        ok: "Clone::clone(&filled);",
        E0277: "Clone::clone(&lease);"
    }
    writing_blocks_that_a_send_may_read("mut lease: Lease, mut filled: Filled") {
        "let request = SendRequest::new(1, filled.clone());",
        ok: "lease.write(0, Role::Key, &[]);",
        E0599: "filled.write(0, Role::Key, &[]);"
    }
    submitting_twice("rank: Transceiver, request: SendRequest, other: SendRequest") {
        "let sending = rank.respond_and_send_async(request);",
        ok: "rank.respond_and_send_async(other);",
        E0382: "rank.respond_and_send_async(request);"
    }
    taking_a_final_state_twice("receiving: Receiving, other: Receiving") {
        "let ended = receiving.wait();",
        ok: "other.wait();",
        E0382: "receiving.wait();"
    }
    copying_a_handle("sending: Sending") {
        "",
        ok: "Clone::clone(sending.ticket());",
        E0277: "Clone::clone(&sending);"
    }
    finishing_a_stream_twice("stream: Streaming, other: Streaming") {
        "let sending = stream.finish(None, None);",
        ok: "other.finish(None, None);",
        E0382: "stream.finish(None, None);"
    }
    firing_an_event_twice("trigger: Trigger, other: Trigger") {
        "trigger.fire();",
        ok: "other.fire();",
        E0382: "trigger.fire();"
    }
    forging_a_completed_receive("received: Received, blocks: Filled") {
        "",
        ok: "let _: Received = received;",
        E0451: "let _ = Received { blocks, ..received };"
    }
    forging_a_completed_send("sent: Sent, blocks: Filled") {
        "",
        ok: "let _: Sent = sent;",
        E0451: "let _ = Sent { blocks, ..sent };"
    }
    forging_a_lease_of_shared_blocks("lease: Lease, filled: Filled") {
        "",
        ok: "let _: Filled = lease.into();",
        E0277: "let _: Lease = filled.into();"
    }
}
