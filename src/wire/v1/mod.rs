//! Wire version 1, for peers of the first release.
//!
//! A [`Frame`] always has the current form. This module translates the frames whose bytes differ
//! in version 1, and refuses those that it lacks.

mod layout;
mod request;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::layout::LayoutV1;
use super::{Frame, Member};
use crate::bounded::at_most;
use crate::error::ensure;
use crate::layout::HeadRoute;
use crate::limits::{MAX_LEGS, MAX_TEAM};
use crate::{Cause, Error, Result};

// A frame's first byte is its number.
const DIRECTORY: u8 = 8;
const BIND: u8 = 9;
const TO_CTX: u8 = 14;
const TO_GEN: u8 = 15;
const LAST_FRAME: u8 = 17;

#[derive(Serialize, Deserialize)]
struct DirectoryV1 {
    /// Each rank's address and layout.
    #[serde(deserialize_with = "at_most::<{ MAX_TEAM as usize }, _, _, _>")]
    members: Vec<(String, LayoutV1)>,
}

#[derive(Serialize, Deserialize)]
struct BindV1 {
    rank: u32,
    layout: LayoutV1,
    #[serde(deserialize_with = "at_most::<MAX_LEGS, _, _, _>")]
    routes: Vec<HeadRoute>,
}

/// Version 1 has no `overloaded`. Gives a frame with that cause another.
fn replace_overloaded(mut frame: Frame, cause: Cause) -> Frame {
    if let Some(reason) = frame.reason_mut().filter(|it| it.cause() == Cause::Overloaded) {
        *reason = Error::new(cause, reason.detail().to_owned());
    }
    frame
}

/// Fails as `incompatible` if the frame needs a later version.
pub fn encode(frame: &Frame) -> Result<Vec<u8>> {
    // `busy` has the same remedy.
    let (number, mut body) = match replace_overloaded(frame.clone(), Cause::Busy) {
        Frame::Directory(members) => {
            let translate = |it: &Member| Ok((it.address.clone(), LayoutV1::new(&it.layout)?));
            let members = members.iter().map(translate).collect::<Result<_>>()?;
            (DIRECTORY, super::encode(&DirectoryV1 { members })?)
        }
        Frame::Bind { rank, layout, routes } => {
            let layout = LayoutV1::new(&layout)?;
            (BIND, super::encode(&BindV1 { rank, layout, routes })?)
        }
        Frame::ToCtx(message) => (TO_CTX, request::encode_to_ctx(message)?),
        Frame::ToGen(message) => (TO_GEN, request::encode_to_gen(message)?),
        frame => {
            let body = super::encode(&frame)?;
            ensure!(body[0] <= LAST_FRAME, Incompatible, "wire version 1 has no frame {}", body[0]);
            return Ok(body);
        }
    };
    body.insert(0, number);
    Ok(body)
}

pub fn decode(body: &[u8]) -> Result<Frame> {
    let frame = match body {
        [DIRECTORY, fields @ ..] => {
            let DirectoryV1 { members } = super::decode(fields)?;
            let translate = |(address, layout): (String, LayoutV1)| {
                Ok(Member { address, layout: Arc::new(layout.into_current()?) })
            };
            let members = members.into_iter().map(translate).collect::<Result<_>>()?;
            Ok(Frame::Directory(Arc::new(members)))
        }
        [BIND, fields @ ..] => {
            let BindV1 { rank, layout, routes } = super::decode(fields)?;
            Ok(Frame::Bind { rank, layout: Arc::new(layout.into_current()?), routes })
        }
        [TO_CTX, fields @ ..] => request::decode_to_ctx(fields).map(Frame::ToCtx),
        [TO_GEN, fields @ ..] => request::decode_to_gen(fields).map(Frame::ToGen),
        _ => {
            // This also refuses a padded number, which would slip past the arms above.
            let number = body.first().copied().unwrap_or_default();
            ensure!(number <= LAST_FRAME, Protocol, "wire version 1 has no frame {number}");
            super::decode(body)
        }
    };
    Ok(replace_overloaded(frame?, Cause::Unknown))
}
