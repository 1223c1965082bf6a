//! Element types. kvferry never converts them; it only checks that both sides agree.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::error;

macro_rules! elements {
    ($($variant:ident, $name:literal, $bits:literal;)*) => {
        /// The type of a buffer's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Element {
            $(#[doc = concat!("`", $name, "`, of ", $bits, " bits.")] $variant,)*
        }

        impl Element {
            /// The size of one element.
            pub fn bits(self) -> u32 {
                match self {
                    $(Self::$variant => $bits,)*
                }
            }

            /// The name that it prints as and parses from.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl FromStr for Element {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self, Error> {
                match name {
                    $($name => Ok(Self::$variant),)*
                    _ => Err(error!(InvalidInput, "`{name}` is none of{}", concat!($(" ", $name),*))),
                }
            }
        }
    };
}

// The order is part of the wire format.
elements! {
    Bf16, "bf16", 16;
    F16, "f16", 16;
    F32, "f32", 32;
    F64, "f64", 64;
    F8E4M3, "f8_e4m3", 8;
    F8E5M2, "f8_e5m2", 8;
    F8E8M0, "f8_e8m0", 8;
    F8E4M3Fnuz, "f8_e4m3fnuz", 8;
    F8E5M2Fnuz, "f8_e5m2fnuz", 8;
    F6E2M3, "f6_e2m3", 6;
    F6E3M2, "f6_e3m2", 6;
    F4, "f4", 4;
    U8, "u8", 8;
    I8, "i8", 8;
    U16, "u16", 16;
    I16, "i16", 16;
    U32, "u32", 32;
    I32, "i32", 32;
    U64, "u64", 64;
    I64, "i64", 64;
    Bool, "bool", 8;
    C64, "c64", 64;
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
