//! Names and values, as `docs/formats.md` specifies them.

use crate::{Checksum, Key};

const MAGIC: &[u8; 4] = b"IMKV";
const VERSION: u32 = 1;
pub(super) const NUM_SLOTS: u16 = 16384;

/// The part of a header that says which block follows.
pub(super) const LABEL_BYTES: usize = 48;
pub(super) const HEADER_BYTES: usize = LABEL_BYTES + size_of::<Checksum>();

pub(super) type Header = [u8; HEADER_BYTES];

/// What comes before the key in each name.
pub(super) fn name_prefix(prefix: &str) -> String {
    // Braces would be a hash tag, and put every block on one node of a cluster.
    let prefix = prefix.replace('%', "%25").replace('{', "%7B").replace('}', "%7D");
    format!("{prefix}:{VERSION}:")
}

/// The hash slot of a name that has no braces.
pub(super) fn slot(name: &str) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(name.as_bytes()) % NUM_SLOTS
}

pub(super) fn label(key: &Key, len_bytes: usize) -> [u8; LABEL_BYTES] {
    let mut label = [0; LABEL_BYTES];
    label[..4].copy_from_slice(MAGIC);
    label[4..8].copy_from_slice(&VERSION.to_le_bytes());
    label[8..40].copy_from_slice(key.as_bytes());
    label[40..].copy_from_slice(&(len_bytes as u64).to_le_bytes());
    label
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Value {
    Whole,
    /// As far as it was read, it is a good block of another size.
    OtherSize,
    Damaged,
}

/// Judges the start of a value: as much as a block of `block_bytes` takes, and one byte more.
pub(super) fn decode(key: &Key, block_bytes: usize, value: &[u8]) -> Value {
    let parts = value.split_first_chunk();
    parts.map_or(Value::Damaged, |(header, bytes)| judge(key, block_bytes, header, bytes))
}

/// As [`decode`], for a value that was read in two parts.
pub(super) fn judge(key: &Key, block_bytes: usize, header: &Header, bytes: &[u8]) -> Value {
    let (found, checksum) = header.split_at(LABEL_BYTES);
    let len_bytes = u64::from_le_bytes(std::array::from_fn(|index| found[40 + index]));
    let len_bytes = usize::try_from(len_bytes).unwrap_or(usize::MAX);
    if *found != label(key, len_bytes) || bytes.len() != len_bytes.min(block_bytes + 1) {
        Value::Damaged
    } else if len_bytes != block_bytes {
        Value::OtherSize
    } else if key.checksum(bytes) == *checksum {
        Value::Whole
    } else {
        Value::Damaged
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: Key = Key::from_bytes([7; 32]);

    fn encode(bytes: &[u8]) -> Vec<u8> {
        [&label(&KEY, bytes.len())[..], &KEY.checksum(bytes), bytes].concat()
    }

    #[test]
    fn a_label_is_as_specified() {
        let expected = [&b"IMKV\x01\0\0\0"[..], &[7; 32], &[2, 1, 0, 0, 0, 0, 0, 0]].concat();
        assert_eq!(label(&KEY, 258)[..], expected);
    }

    #[test]
    fn every_flip_cut_and_addition_is_damage() {
        let value = encode(b"a block");
        assert_eq!(decode(&KEY, 7, &value), Value::Whole);
        for bit in 0..8 * value.len() {
            let mut flipped = value.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode(&KEY, 7, &flipped), Value::Damaged, "bit {bit}");
        }
        for len in 0..value.len() {
            assert_eq!(decode(&KEY, 7, &value[..len]), Value::Damaged, "{len} bytes");
        }
        assert_eq!(decode(&KEY, 7, &[&value[..], b"!"].concat()), Value::Damaged);
        assert_eq!(decode(&Key::from_bytes([8; 32]), 7, &value), Value::Damaged);
    }

    #[test]
    fn a_block_of_another_size_is_not_damage() {
        let value = encode(b"a block");
        assert_eq!(decode(&KEY, 9, &value), Value::OtherSize);
        assert_eq!(decode(&KEY, 3, &value[..HEADER_BYTES + 4]), Value::OtherSize);
    }

    #[test]
    fn a_prefix_is_no_hash_tag_and_stays_apart_from_others() {
        assert_eq!(name_prefix("{a} b*"), "%7Ba%7D b*:1:");
        assert_ne!(name_prefix("%7B"), name_prefix("{"));
    }

    #[test]
    fn slots_are_those_of_the_cluster_specification() {
        assert_eq!(slot("123456789"), 0x31c3);
    }
}
