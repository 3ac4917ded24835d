//! Bicubic resampling with Pillow's bits. They are the same on every processor, which an image's place in the prefix
//! cache relies on.

use super::Size;
use crate::program::Pixels;

/// Of a weight's fraction.
const BITS: u32 = 22;

/// Across first, and then down, with a rounding to bytes after each.
pub fn resized(image: Pixels, [width, height]: Size) -> Pixels {
    let Pixels { width: old_width, height: old_height, mut rgb } = image;
    if width != old_width {
        let taps = taps(old_width, width);
        rgb = rgb.chunks(3 * old_width).flat_map(|row| resampled(row, 3, &taps)).collect();
    }
    if height != old_height {
        rgb = resampled(&rgb, 3 * width, &taps(old_height, height));
    }
    Pixels { width, height, rgb }
}

/// `values` are entries of `len` bytes.
fn resampled(values: &[u8], len: usize, taps: &[(usize, Vec<i32>)]) -> Vec<u8> {
    let (mut out, mut sums) = (Vec::with_capacity(taps.len() * len), vec![0; len]);
    for (first, weights) in taps {
        sums.fill(1 << (BITS - 1));
        for (entry, weight) in values[first * len..].chunks(len).zip(weights) {
            sums.iter_mut().zip(entry).for_each(|(sum, &value)| *sum += weight * i32::from(value));
        }
        out.extend(sums.iter().map(|sum| (sum >> BITS).clamp(0, 255) as u8));
    }
    out
}

/// For each new entry, the first old one that it takes, and their weights. Shrinking widens the filter.
fn taps(old: usize, new: usize) -> Vec<(usize, Vec<i32>)> {
    let scale = old as f64 / new as f64;
    let (reach, narrowing) = (2.0 * scale.max(1.0), 1.0 / scale.max(1.0));
    let each = (0..new).map(|at| {
        let centre = (at as f64 + 0.5) * scale;
        let taken = (centre - reach + 0.5) as usize..((centre + reach + 0.5) as usize).min(old);
        let weights = Vec::from_iter(taken.clone().map(|from| cubic((from as f64 - centre + 0.5) * narrowing)));
        let total: f64 = weights.iter().sum();
        (taken.start, weights.iter().map(|weight| (weight / total * f64::from(1 << BITS)).round() as i32).collect())
    });
    each.collect()
}

fn cubic(distance: f64) -> f64 {
    match distance.abs() {
        x @ ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x @ ..2.0 => -0.5 * (((x - 5.0) * x + 8.0) * x - 4.0),
        _ => 0.0,
    }
}
