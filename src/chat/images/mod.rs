//! From an image's file to the pixels that a tower takes, as each model's reference processor makes them.

mod file;
mod resize;
#[cfg(test)]
mod tests;

pub use self::file::{ImageError, ImageFile};
use self::resize::resized;
use crate::models::vision::Framing;
use crate::program::Pixels;

/// Qwen's processor refuses an image whose sides differ by more.
const MOST_STRETCH: usize = 200;

/// In pixels: width, then height.
pub type Size = [usize; 2];

/// The size at which a tower takes an image, in at most so many of its blocks.
pub fn canvas(framing: Framing, size: Size, most_blocks: usize) -> Result<Size, ImageError> {
    let Framing { block, least_area, pads, .. } = framing;
    let most_area = framing.most_area.min(most_blocks * block * block).max(block * block);
    let least_area = least_area.min(most_area);
    if pads {
        return Ok(padded_canvas(size, block, least_area, most_area));
    }
    if size[0].max(size[1]) > MOST_STRETCH * size[0].min(size[1]) {
        return Err(ImageError::TooNarrow(MOST_STRETCH));
    }
    let (area, in_blocks) = ((size[0] * size[1]) as f64, |side: f64| side / block as f64);
    let mut blocks = size.map(|side| in_blocks(side as f64).round_ties_even() as usize);
    if blocks[0] * blocks[1] * block * block > most_area {
        blocks = size.map(|side| (in_blocks(side as f64 / (area / most_area as f64).sqrt()) as usize).max(1));
    } else if blocks[0] * blocks[1] * block * block < least_area {
        blocks = size.map(|side| in_blocks(side as f64 * (least_area as f64 / area).sqrt()).ceil() as usize);
    }
    // Rounding up, to one block or to the least area, may have gone past the most.
    let (longer, most) = (usize::from(blocks[1] > blocks[0]), most_area / (block * block));
    blocks[1 - longer] = blocks[1 - longer].clamp(1, most);
    blocks[longer] = blocks[longer].clamp(1, most / blocks[1 - longer]);
    Ok(blocks.map(|count| count * block))
}

fn padded_canvas(size @ [width, height]: Size, block: usize, least_area: usize, most_area: usize) -> Size {
    let (aligned, area) =
        (|size: Size| size.map(|side| side.max(1).next_multiple_of(block)), |size: Size| size[0] * size[1]);
    let mut canvas = aligned(size);
    if area(canvas) < least_area {
        let scale = (least_area as f64 / area(size) as f64).sqrt();
        canvas = aligned(size.map(|side| (side as f64 * scale).ceil() as usize));
    }
    if area(canvas) <= most_area {
        return canvas;
    }
    let mut smaller = (1..=height).rev().map(|own| aligned([width * own / height, own]));
    smaller.find(|&canvas| area(canvas) <= most_area).unwrap_or([block; 2])
}

/// Brings an image to its [`canvas`].
pub fn framed(framing: Framing, image: Pixels, canvas @ [width, height]: Size) -> Pixels {
    if !framing.pads {
        return resized(image, canvas);
    }
    let scale = (width as f64 / image.width as f64).min(height as f64 / image.height as f64);
    let scale = if image.width * image.height >= framing.least_area { scale.min(1.0) } else { scale };
    let sides = [(image.width, width), (image.height, height)];
    let own = resized(image, sides.map(|(side, most)| ((side as f64 * scale) as usize).clamp(1, most)));
    let mut rgb = vec![0; 3 * width * height];
    rgb.chunks_mut(3 * width)
        .zip(own.rgb.chunks(3 * own.width))
        .for_each(|(row, own)| row[..own.len()].copy_from_slice(own));
    Pixels { width, height, rgb }
}

/// Shares `total` blocks among images that want so many each. None is cut while a larger one keeps more.
pub fn most_blocks(mut wanted: Vec<usize>, mut total: usize) -> usize {
    wanted.sort_unstable();
    for (own, left) in wanted.iter().zip((1..=wanted.len()).rev()) {
        if own * left > total {
            return (total / left).max(1);
        }
        total -= own;
    }
    wanted.last().copied().unwrap_or(1)
}
