//! Messages about requests, as wire version 1 encodes them. The bytes follow the frame's number.
//!
//! The core refuses what a version 1 peer cannot do before it gets here. What is left out of a
//! message is only what such a peer would not use.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{ensure, error, on_wire};
use crate::proto::{
    Ask, Attempt, Aux, Decline, Offer, Part, RankId, RequestId, Seal, Tables, TicketEpoch, ToCtx,
    ToGen, Want, some_tables,
};
use crate::wire::{decode, encode};
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
enum ToCtxV1 {
    Ask(RequestId, Attempt, Option<TicketEpoch>, RankId, Arc<Want>),
    Read(RequestId, Attempt, u64),
    Withdraw(RequestId, Attempt, #[serde(with = "on_wire")] Error),
    Decline(RequestId, Option<TicketEpoch>, u64, #[serde(with = "on_wire")] Error),
}

#[derive(Serialize, Deserialize)]
enum ToGenV1 {
    Offer(
        Attempt,
        Part,
        #[serde(deserialize_with = "some_tables")] Option<Arc<Tables>>,
        Option<Arc<Aux>>,
    ),
    Sealed(Attempt, u64),
    Revoke(Attempt, #[serde(with = "on_wire")] Error),
}

pub fn encode_to_ctx(message: ToCtx) -> Result<Vec<u8>> {
    encode(&match message {
        ToCtx::Ask(Ask { id, attempt, epoch, rank_id, want, .. }) => {
            ToCtxV1::Ask(id, attempt, epoch, rank_id, want)
        }
        ToCtx::Read { id, attempt, digest } => ToCtxV1::Read(id, attempt, digest),
        ToCtx::Withdraw { id, attempt, reason } => ToCtxV1::Withdraw(id, attempt, reason),
        ToCtx::Decline(Decline { id, epoch, instance, reason, .. }) => {
            ToCtxV1::Decline(id, epoch, instance, reason)
        }
        ToCtx::Confirm { .. } | ToCtx::Hold { .. } | ToCtx::Release { .. } => {
            return Err(error!(Incompatible, "wire version 1 has no holds or confirmations"));
        }
    })
}

pub fn decode_to_ctx(bytes: &[u8]) -> Result<ToCtx> {
    Ok(match decode(bytes)? {
        ToCtxV1::Ask(id, attempt, epoch, rank_id, want) => {
            let (receive, prefix, version_1) = (id.into(), false, true);
            ToCtx::Ask(Ask { id, attempt, epoch, rank_id, want, receive, prefix, version_1 })
        }
        ToCtxV1::Read(id, attempt, digest) => ToCtx::Read { id, attempt, digest },
        ToCtxV1::Withdraw(id, attempt, reason) => ToCtx::Withdraw { id, attempt, reason },
        ToCtxV1::Decline(id, epoch, instance, reason) => {
            ToCtx::Decline(Decline { id, epoch, instance, reason, receive: id.into(), rank: None })
        }
    })
}

pub fn encode_to_gen(message: ToGen) -> Result<Vec<u8>> {
    encode(&match message {
        ToGen::Offer(Offer { attempt, part, tables, aux, updates, send_tokens }) => {
            let plain = updates.is_empty() && send_tokens.is_none();
            ensure!(plain, Incompatible, "wire version 1 has no prefixes or growing tables");
            ToGenV1::Offer(attempt, part, tables, aux)
        }
        ToGen::Sealed { attempt, seal } => ToGenV1::Sealed(attempt, seal.digest),
        ToGen::Revoke { attempt, reason } => ToGenV1::Revoke(attempt, reason),
    })
}

pub fn decode_to_gen(bytes: &[u8]) -> Result<ToGen> {
    Ok(match decode(bytes)? {
        ToGenV1::Offer(attempt, part, tables, aux) => {
            ToGen::Offer(Offer { tables, aux, ..Offer::new(attempt, part) })
        }
        ToGenV1::Sealed(attempt, digest) => {
            ToGen::Sealed { attempt, seal: Seal { digest, ..Seal::default() } }
        }
        ToGenV1::Revoke(attempt, reason) => ToGen::Revoke { attempt, reason },
    })
}
