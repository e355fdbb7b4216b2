//! The one canonical encoding: postcard, with every other spelling of a value refused.

use alloc::vec::Vec;
use core::fmt::Debug;

use postcard::ser_flavors::Flavor;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zeroize::Zeroizing;

use crate::Error;

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    // Postcard fails only on sequences of unknown length, which no type of ours has.
    postcard::to_allocvec(value).unwrap_or_default()
}

/// Like [`encode`], into one buffer that never grows and is erased when dropped, so that no copy is left behind.
pub fn encode_secret<T: Serialize>(value: &T) -> Zeroizing<Vec<u8>> {
    let buffer = Vec::with_capacity(encoded_size(value));
    Zeroizing::new(postcard::to_extend(value, buffer).unwrap_or_default())
}

pub fn encoded_size<T: Serialize>(value: &T) -> usize {
    postcard::serialize_with_flavor(value, postcard::ser_flavors::Size::default()).unwrap_or_default()
}

/// Decodes all of `bytes`, and only if encoding the result gives the same bytes again.
pub fn decode<'a, T: Serialize + Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Error> {
    match decode_prefix(bytes)? {
        (value, []) => Ok(value),
        _ => Err(Error::Malformed),
    }
}

/// Like [`decode`], for a value that opens with a [`Version`]: a later version is named as such.
pub fn decode_versioned<'a, T: Serialize + Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Error> {
    // Given its first byte alone, a type that knows that version only runs out of input.
    let is_refused = |version| matches!(postcard::from_bytes::<T>(version), Err(postcard::Error::SerdeDeCustom));
    match bytes.get(..1) {
        Some(first @ &[version]) if version > 0 && is_refused(first) => Err(Error::NewerFormat(version)),
        _ => decode(bytes),
    }
}

/// Like [`decode`], but it also gives the bytes that follow the value.
pub fn decode_prefix<'a, T: Serialize + Deserialize<'a>>(bytes: &'a [u8]) -> Result<(T, &'a [u8]), Error> {
    let (value, rest) = postcard::take_from_bytes::<T>(bytes).map_err(|_| Error::Malformed)?;
    let used = &bytes[..bytes.len() - rest.len()];
    postcard::serialize_with_flavor(&value, MustEqual(used)).map_err(|_| Error::Malformed)?;
    Ok((value, rest))
}

/// The byte that opens every stored or signed value. Each format names its own `N`, and so changes alone.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Version<const N: u8>;

/// Any [`Version`].
pub trait FormatVersion: Serialize + DeserializeOwned + Debug + Copy + Default + Eq + Send + Sync {}

impl<const N: u8> FormatVersion for Version<N> {}

impl<const N: u8> Serialize for Version<N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u8(N)
    }
}

impl<'de, const N: u8> Deserialize<'de> for Version<N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u8::deserialize(deserializer)? {
            version if version == N => Ok(Self),
            0 => Err(serde::de::Error::custom("there is no format version 0")),
            other => Err(serde::de::Error::custom(Error::NewerFormat(other))),
        }
    }
}

/// Compares an encoding with the input as it is produced, so that a large message is not copied.
struct MustEqual<'a>(&'a [u8]);

impl Flavor for MustEqual<'_> {
    type Output = ();

    fn try_extend(&mut self, data: &[u8]) -> postcard::Result<()> {
        self.0 = self.0.strip_prefix(data).ok_or(postcard::Error::SerdeSerCustom)?;
        Ok(())
    }

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    fn finalize(self) -> postcard::Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(postcard::Error::SerdeSerCustom) }
    }
}

/// Gives a newtype over a byte array its two spellings: raw in the canonical encoding, hex in JSON and TOML.
macro_rules! fixed_bytes {
    ($type:ident, $length:literal) => {
        impl core::fmt::Display for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.write_str(&hex::encode(self.0))
            }
        }

        impl core::fmt::Debug for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                core::fmt::Display::fmt(self, f)
            }
        }

        impl core::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let mut bytes = [0; $length];
                hex::decode_to_slice(text.trim(), &mut bytes)
                    .map_err(|_| $crate::Error::invalid(alloc::format!("expected {} hex digits", $length * 2)))?;
                Ok(Self(bytes))
            }
        }

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    return serializer.collect_str(self);
                }
                let mut tuple = serializer.serialize_tuple($length)?;
                for byte in &self.0 {
                    serde::ser::SerializeTuple::serialize_element(&mut tuple, byte)?;
                }
                serde::ser::SerializeTuple::end(tuple)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if deserializer.is_human_readable() {
                    return alloc::string::String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom);
                }
                // Serde stops at arrays of 32, so longer ones are read in rows.
                let rows = <[[u8; 32]; $length / 32]>::deserialize(deserializer)?;
                let mut bytes = [0; $length];
                bytes.copy_from_slice(rows.as_flattened());
                Ok(Self(bytes))
            }
        }
    };
}
pub(crate) use fixed_bytes;
