//! An image's file, as the picture that a person sees.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};

use super::Size;
use crate::program::Pixels;

/// Room for a phone's largest photographs.
const MOST_PIXELS: usize = 64_000_000;
const LONGEST_SIDE: usize = 32_768;

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("it is no PNG, JPEG, WebP or GIF")]
    Unknown,
    #[error("it is {0} by {1} pixels; the limits are {MOST_PIXELS} in all and {LONGEST_SIDE} a side")]
    TooLarge(u32, u32),
    #[error("one of its sides is over {0} times the other")]
    TooNarrow(usize),
    #[error("it is cut short")]
    CutShort,
    #[error("it is damaged or cut short: {0:.200}")]
    Damaged(String),
}

impl From<image::ImageError> for ImageError {
    fn from(error: image::ImageError) -> Self {
        Self::Damaged(error.to_string())
    }
}

/// One whose header has been read, and is within the limits.
pub struct ImageFile {
    bytes: Vec<u8>,
    format: ImageFormat,
    orientation: Orientation,
    /// Once it is upright.
    pub size: Size,
}

impl ImageFile {
    /// Its bytes tell its format, whatever it was called.
    pub fn open(bytes: Vec<u8>) -> Result<Self, ImageError> {
        let format =
            image::guess_format(&bytes).ok().filter(ImageFormat::reading_enabled).ok_or(ImageError::Unknown)?;
        let mut decoder = decoder(&bytes, format)?;
        let ((width, height), orientation) = (decoder.dimensions(), decoder.orientation());
        let (mut size, orientation) =
            ([width as usize, height as usize], orientation.unwrap_or(Orientation::NoTransforms));
        if size.iter().any(|&side| side > LONGEST_SIDE) || size[0] * size[1] > MOST_PIXELS {
            return Err(ImageError::TooLarge(width, height));
        }
        if size.contains(&0) || !is_whole(&bytes, format) {
            return Err(ImageError::CutShort);
        }
        // EXIF numbers the turns that swap the sides from 5.
        size.rotate_left(usize::from(orientation.to_exif() >= 5));
        drop(decoder);
        Ok(Self { bytes, format, orientation, size })
    }

    /// Its first frame, upright, and over white where it is transparent.
    pub fn decode(&self) -> Result<Pixels, ImageError> {
        let mut image = DynamicImage::from_decoder(decoder(&self.bytes, self.format)?)?;
        image.apply_orientation(self.orientation);
        let (width, height) = (image.width() as usize, image.height() as usize);
        let over_white = |value: u8, alpha: u8| 255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8;
        let rgb = match image.color().has_alpha() {
            true => image.into_rgba8().pixels().flat_map(|it| [0, 1, 2].map(|at| over_white(it[at], it[3]))).collect(),
            false => image.into_rgb8().into_raw(),
        };
        Ok(Pixels { width, height, rgb })
    }
}

fn decoder(bytes: &[u8], format: ImageFormat) -> Result<impl ImageDecoder, ImageError> {
    let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(bytes), format), Limits::default());
    limits.max_alloc = Some(8 * MOST_PIXELS as u64);
    reader.limits(limits);
    Ok(reader.into_decoder()?)
}

/// Decoders fill what a JPEG lacks with grey, and lose the orientation that ends a WebP. The others notice.
fn is_whole(bytes: &[u8], format: ImageFormat) -> bool {
    match (format, bytes) {
        (ImageFormat::Jpeg, _) => jpeg_ends(bytes),
        (ImageFormat::WebP, &[_, _, _, _, a, b, c, d, ref rest @ ..]) => {
            u32::from_le_bytes([a, b, c, d]) as usize <= rest.len()
        }
        _ => true,
    }
}

/// A thumbnail has an end of its own, before the first scan.
fn jpeg_ends(mut rest: &[u8]) -> bool {
    const SCAN: u8 = 0xda;
    loop {
        let skipped = match *rest {
            [0xff, SCAN, ..] => return memchr::memmem::find(rest, &[0xff, 0xd9]).is_some(),
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => 2 + usize::from(u16::from_be_bytes([high, low])),
            [] => return false,
            _ => 1,
        };
        rest = rest.get(skipped..).unwrap_or_default();
    }
}
