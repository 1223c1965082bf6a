//! The start of every connection: agree on a version, then prove a shared secret both ways.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::{Frame, encode, random};
use crate::Result;
use crate::error::{ensure, error};

/// The newest wire version that this release speaks.
pub const VERSION: u16 = 2;

const MAGIC: [u8; 4] = *b"KVFY";
const MIN_SECRET_BYTES: usize = 16;

/// A key that every rank of both sides knows. It never crosses the wire, and never prints.
#[derive(Clone)]
pub struct Secret(Arc<[u8]>);

impl Secret {
    /// Takes at least 16 bytes, which should be random.
    pub fn new(bytes: impl AsRef<[u8]>) -> Result<Self> {
        let bytes = bytes.as_ref();
        let long = bytes.len() >= MIN_SECRET_BYTES;
        ensure!(long, InvalidInput, "a secret needs at least {MIN_SECRET_BYTES} bytes");
        // HMAC pads its key with zeros, so this one would be the same as none.
        ensure!(bytes.iter().any(|&byte| byte != 0), InvalidInput, "a secret cannot be all zeros");
        Ok(Self(bytes.into()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Purpose {
    /// Gen to ctx.
    Link,
    /// A rank to rank 0 of its team.
    Team,
    /// Gen to ctx, for one of a link's data sockets.
    Data,
}

impl Purpose {
    /// Ctx and gen may be of different releases. The ranks of one team may not.
    fn versions(self) -> RangeInclusive<u16> {
        match self {
            Self::Link => 1..=VERSION,
            Self::Team => VERSION..=VERSION,
            Self::Data => 2..=VERSION,
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum GreetingFrame {
    Hello,
    Challenge,
    DiallerProof,
    ListenerProof,
    Nothing,
}

/// One end's part in a greeting. The dialler proves itself first, so a stranger learns nothing
/// from a listener.
#[derive(Clone)]
pub struct Greeting {
    awaited: GreetingFrame,
    purpose: Purpose,
    /// The versions that this end speaks, and from the Challenge on the one that was chosen.
    versions: RangeInclusive<u16>,
    /// Keyed by the secret, or by no bytes without one, and fed the frames so far.
    transcript: Hmac<Sha256>,
}

impl Greeting {
    pub fn listen(purpose: Purpose, secret: Option<&Secret>) -> Self {
        let key = secret.map_or(&[][..], |secret| &secret.0);
        let transcript = Hmac::new_from_slice(key).expect("HMAC takes a key of any length");
        Self { awaited: GreetingFrame::Hello, purpose, versions: purpose.versions(), transcript }
    }

    /// Also returns the first frame to send.
    pub fn dial(purpose: Purpose, secret: Option<&Secret>) -> Result<(Self, Frame)> {
        Self::listen(purpose, secret).into_dialler()
    }

    /// Turns a greeting that has heard nothing into the dialling end, and returns its Hello.
    pub fn into_dialler(mut self) -> Result<(Self, Frame)> {
        let ((oldest, newest), purpose) = (self.versions.clone().into_inner(), self.purpose);
        let hello = Frame::Hello { magic: MAGIC, oldest, newest, purpose, nonce: random()? };
        self.transcript.update(&encode(&hello)?);
        self.awaited = GreetingFrame::Challenge;
        Ok((self, hello))
    }

    /// Speaks this version alone, as another release would.
    #[cfg(any(test, feature = "internals"))]
    pub fn only_version(self, version: u16) -> Self {
        Self { versions: version..=version, ..self }
    }

    /// The version that both ends speak, once the greeting is complete.
    pub fn version(&self) -> u16 {
        *self.versions.end()
    }

    /// A listener knows it once it has heard Hello.
    pub fn purpose(&self) -> Purpose {
        self.purpose
    }

    pub fn is_complete(&self) -> bool {
        matches!(self.awaited, GreetingFrame::Nothing)
    }

    /// Takes the other end's frame, and returns the reply if there is one (R2).
    pub fn hear(&mut self, frame: Frame) -> Result<Option<Frame>> {
        let (awaited, reply) = match (self.awaited, &frame) {
            (GreetingFrame::Hello, &Frame::Hello { magic: MAGIC, oldest, newest, purpose, .. }) => {
                // Data sockets come to their link's port.
                if (self.purpose, purpose) == (Purpose::Link, Purpose::Data) {
                    (self.purpose, self.versions) = (purpose, purpose.versions());
                }
                let (first, last) = self.versions.clone().into_inner();
                // The highest that both speak (R32).
                let version = newest.min(last);
                ensure!(
                    version >= oldest.max(first),
                    Incompatible,
                    "wire version: the listener speaks {first} to {last}, \
                     the dialler {oldest} to {newest}"
                );
                let served = self.purpose;
                ensure!(
                    purpose == served,
                    Incompatible,
                    "this is a {served:?} port, not {purpose:?}"
                );
                self.versions = version..=version;
                let challenge = Frame::Challenge { version, nonce: random()? };
                self.transcript.update(&encode(&frame)?);
                self.transcript.update(&encode(&challenge)?);
                (GreetingFrame::DiallerProof, Some(challenge))
            }
            (GreetingFrame::Challenge, &Frame::Challenge { version, .. })
                if self.versions.contains(&version) =>
            {
                self.versions = version..=version;
                self.transcript.update(&encode(&frame)?);
                (GreetingFrame::ListenerProof, Some(self.prove("dialler")))
            }
            (GreetingFrame::DiallerProof, Frame::Proof(proof)) => {
                self.verify("dialler", proof)?;
                (GreetingFrame::Nothing, Some(self.prove("listener")))
            }
            (GreetingFrame::ListenerProof, Frame::Proof(proof)) => {
                self.verify("listener", proof)?;
                (GreetingFrame::Nothing, None)
            }
            _ => return Err(frame.out_of_turn("kvferry's greeting")),
        };
        self.awaited = awaited;
        Ok(reply)
    }

    fn prove(&self, role: &str) -> Frame {
        Frame::Proof(self.transcript.clone().chain_update(role).finalize().into_bytes().into())
    }

    fn verify(&self, role: &str, proof: &[u8; 32]) -> Result<()> {
        let checked = self.transcript.clone().chain_update(role).verify_slice(proof);
        checked.map_err(|_| error!(Unauthenticated, "the two ends do not have the same secret"))
    }
}

#[test]
fn the_highest_common_version_is_chosen() {
    let agree = |mut listener: Greeting, dialler: Greeting| -> Result<[u16; 2]> {
        let (mut dialler, hello) = dialler.into_dialler()?;
        let mut next = Some(hello);
        while let Some(frame) = next {
            next = dialler.hear(listener.hear(frame)?.expect("the listener always answers"))?;
        }
        Ok([listener.version(), dialler.version()])
    };
    let [link, team] = [Purpose::Link, Purpose::Team].map(|it| move || Greeting::listen(it, None));
    assert_eq!(agree(link(), link()), Ok([2, 2]));
    assert_eq!(agree(link(), link().only_version(1)), Ok([1, 1]));
    assert_eq!(agree(link().only_version(1), link()), Ok([1, 1]));
    for refused in [agree(link(), link().only_version(3)), agree(team(), team().only_version(1))] {
        assert!(refused.unwrap_err().detail().starts_with("wire version"));
    }
}
