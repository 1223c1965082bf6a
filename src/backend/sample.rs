//! The known bytes that cross a path before it is trusted with a cache.

use crate::Result;
use crate::error::ensure;

/// Many packets, and enough for UCX to use each rail.
pub const BYTES: usize = 64 << 10;

pub fn bytes() -> Vec<u8> {
    (0..BYTES as u32).map(|index| (index.wrapping_mul(0x9E37_79B1) >> 24) as u8).collect()
}

pub fn check(arrived: &[u8]) -> Result<()> {
    ensure!(
        arrived == bytes(),
        Unreachable,
        "test bytes arrived changed; between PCIe devices, check the IOMMU and ACS"
    );
    Ok(())
}

#[test]
fn a_changed_or_shifted_sample_is_refused() {
    let good = bytes();
    assert_eq!((&good[..4], check(&good)), (&[0x00, 0x9E, 0x3C, 0xDA][..], Ok(())));
    let (mut changed, mut shifted) = (good.clone(), good);
    changed[BYTES - 1] ^= 1;
    shifted.rotate_left(4096);
    assert!([changed, shifted, vec![0; BYTES]].iter().all(|bad| check(bad).is_err()));
}
