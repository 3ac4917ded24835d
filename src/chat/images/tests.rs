//! tests/vision_checkpoints.py writes the files.

use std::fs;

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

fn read(name: &str) -> Vec<u8> {
    fs::read(format!("tests/fixtures/images/{name}")).unwrap()
}

fn decoded(bytes: Vec<u8>) -> Result<Pixels, ImageError> {
    ImageFile::open(bytes)?.decode()
}

#[test]
fn each_kind_of_file_gives_the_picture_that_a_person_sees() {
    for (name, seen, tolerance) in [
        ("turned.jpg", "colours.png", 4),
        ("mirrored.webp", "colours.png", 0),
        ("cmyk.jpg", "colours.png", 4),
        ("progressive.jpg", "colours.png", 4),
        ("palette.png", "colours.png", 0),
        ("animated.gif", "colours.png", 0),
        ("grey.png", "greys.png", 0),
        ("grey-16-bit.png", "greys.png", 0),
        ("transparent.png", "over-white.png", 1),
    ] {
        let (file, seen) = (ImageFile::open(read(name)).unwrap(), decoded(read(seen)).unwrap());
        let own = file.decode().unwrap();
        assert!([file.size, [own.width, own.height]] == [[seen.width, seen.height]; 2], "{name}");
        let worst = own.rgb.iter().zip(&seen.rgb).map(|(own, seen)| own.abs_diff(*seen)).max().unwrap();
        assert!(worst <= tolerance, "{name} is off by {worst}");
    }
    assert_eq!(decoded(read("colours.png")).unwrap().rgb[..3], [220, 30, 40]);
}

#[test]
fn a_file_that_is_cut_short_is_refused_wherever_it_ends() {
    for name in ["turned.jpg", "progressive.jpg", "mirrored.webp", "palette.png", "animated.gif"] {
        let (bytes, whole) = (read(name), decoded(read(name)).unwrap());
        // Its last bytes may hold nothing of the first frame.
        for len in 0..bytes.len() {
            assert!(decoded(bytes[..len].to_vec()).map_or(true, |own| own == whole), "{name} at {len} bytes");
        }
    }
}

#[test]
fn a_huge_image_is_refused_by_its_header_and_another_format_by_its_bytes() {
    let mut bytes = read("animated.gif");
    bytes[6..10].copy_from_slice(&[0x28, 0x23, 0x28, 0x23]);
    assert!(matches!(ImageFile::open(bytes), Err(ImageError::TooLarge(9000, 9000))));
    assert!(matches!(ImageFile::open(b"BM a bitmap".to_vec()), Err(ImageError::Unknown)));
}

#[test]
fn the_largest_images_give_way_first() {
    assert_eq!([60, 59, 30, 2].map(|total| most_blocks(vec![40, 5, 15], total)), [40, 39, 12, 1]);
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_canvas_is_whole_blocks_within_its_budget(size in [1..3000usize, 1..3000usize], most in 1..300usize, pads: bool) {
        let framing = Framing { block: 28, least_area: 1 << 16, most_area: 1 << 24, pads };
        if let Ok(canvas) = canvas(framing, size, most) {
            prop_assert!(canvas.iter().all(|&side| side > 0 && side % 28 == 0) && canvas[0] * canvas[1] <= most * 28 * 28);
        } else {
            prop_assert!(!pads && size[0].max(size[1]) > 200 * size[0].min(size[1]));
        }
    }

    #[test]
    fn a_damaged_file_gives_an_error_or_pixels_of_its_size(kind in 0..4usize, changes: [(usize, u8); 2]) {
        let mut bytes = read(["turned.jpg", "mirrored.webp", "palette.png", "animated.gif"][kind]);
        let len = bytes.len();
        changes.into_iter().for_each(|(at, byte)| bytes[at % len] = byte);
        if let Ok(Pixels { width, height, rgb }) = decoded(bytes) {
            prop_assert_eq!(rgb.len(), 3 * width * height);
        }
    }
}
