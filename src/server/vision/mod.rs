//! `--vision`: which of a conversation's images the model is shown, at what sizes, and where in its prompt.

mod fetch;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use base64::Engine as _;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use self::fetch::FetchError;
pub use self::fetch::Fetcher;
use super::error::ApiError;
use super::intake::{Allowance, Held};
use crate::chat::images::{self, ImageFile};
use crate::chat::{Encoded, Image, Message};
use crate::engine::Shown;
use crate::models::vision::Framing;
use crate::program::{Picture, Pixels};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// For the resized images of all requests, from their arrival to the end of their replies.
const MOST_PIXEL_BYTES: usize = 1 << 30;
/// Decoding takes up to 16 bytes a pixel, so larger files take turns.
const LARGE_PIXELS: usize = 16_000_000;
/// Requests that wait for URLs. The other places in the intake stay free for those that do not.
const MOST_FETCHING: usize = 4;

pub struct Vision {
    pub framing: Framing,
    /// The mean and the deviation of each channel, on which the tower's rows depend too.
    pub colours: [[f32; 3]; 2],
    /// The tokens that open an image, stand for each of its rows, and close it.
    pub markers: [u32; 3],
    /// In a request, which has `tokens` for them all.
    pub most_images: usize,
    pub tokens: usize,
    pub most_tokens_each: usize,
    /// Set if images may come from the web.
    pub fetcher: Option<Fetcher>,
    pub room: Room,
}

/// What the images of all requests share.
pub struct Room {
    pixels: Allowance,
    fetching: Allowance,
    decoding: Mutex<()>,
}

impl Default for Room {
    fn default() -> Self {
        let [pixels, fetching] = [MOST_PIXEL_BYTES, MOST_FETCHING].map(Allowance::new);
        Self { pixels, fetching, decoding: Mutex::default() }
    }
}

/// An image at the tower's size, which counts until its request has ended.
pub struct Framed {
    pixels: Pixels,
    _bytes: Held,
}

impl AsRef<Pixels> for Framed {
    fn as_ref(&self) -> &Pixels {
        &self.pixels
    }
}

/// The reason why an image cannot be read, if it cannot.
type Readable<T> = Result<T, String>;

/// For a server without vision: leaves the notes, or refuses the question.
pub fn leave_out(messages: &mut [Message]) -> Result<(), ApiError> {
    let mut images = messages.iter_mut().flat_map(|message| std::mem::take(&mut message.images));
    // Claude Code takes an attachment out of its history when it reads "could not process".
    let advice = "could not process image, since this model reads text only. Leave it out, or start the server with \
                  --vision and a model that has a tower";
    images.find(|image| image.is_asked).map_or(Ok(()), |image| Err(ApiError::unsupported(&image.field, advice)))
}

impl Vision {
    /// The pixels of each image that stays in the messages, in their order. This can take a while.
    pub fn read(&self, messages: &mut [Message]) -> Result<Vec<Arc<Framed>>, ApiError> {
        self.drop_oldest(messages)?;
        let images = Vec::from_iter(messages.iter().flat_map(|message| &message.images));
        let files = self.open(&images)?;
        let most = images::most_blocks(files.iter().flatten().map(|&(_, wanted)| wanted).collect(), self.tokens);
        let mut read = Vec::new();
        for (image, file) in images.into_iter().zip(files) {
            let own = match file {
                Ok((file, wanted)) => self.frame(&file, if wanted > most { most } else { self.most_tokens_each })?,
                Err(reason) => Err(reason),
            };
            read.push(unless_asked(image, own)?);
        }
        leave_notes(messages, read.iter().map(|own| own.as_ref().err().cloned()));
        Ok(read.into_iter().flatten().collect())
    }

    /// Each file, with the tokens that it would take by itself.
    fn open(&self, images: &[&Image]) -> Result<Vec<Readable<(ImageFile, usize)>>, ApiError> {
        let is_remote = |image: &&Image| image.url.as_ref().is_some_and(|url| !url.starts_with("data:"));
        let fetches = self.fetcher.is_some() && images.iter().any(is_remote);
        let (_turn, started) = (self.room.fetching.hold(fetches.into())?, Instant::now());
        let open = |image: &Image| {
            let file = ImageFile::open(self.bytes(image, started)?).map_err(|error| error.to_string())?;
            let [width, height] = self.canvas(&file, self.most_tokens_each)?;
            Ok((file, width * height / self.framing.block.pow(2)))
        };
        images.iter().map(|image| unless_asked(image, open(image))).collect()
    }

    fn canvas(&self, file: &ImageFile, most_tokens: usize) -> Readable<images::Size> {
        images::canvas(self.framing, file.size, most_tokens).map_err(|error| error.to_string())
    }

    fn frame(&self, file: &ImageFile, most_tokens: usize) -> Result<Readable<Arc<Framed>>, ApiError> {
        let _turn = (file.size[0] * file.size[1] > LARGE_PIXELS).then(|| self.room.decoding.lock());
        let framed =
            |canvas| Ok(images::framed(self.framing, file.decode().map_err(|error| error.to_string())?, canvas));
        Ok(match self.canvas(file, most_tokens).and_then(framed) {
            Ok(pixels) => Ok(Arc::new(Framed { _bytes: self.room.pixels.hold(pixels.rgb.len())?, pixels })),
            Err(reason) => Err(reason),
        })
    }

    /// Gives each image all of its tokens, and returns where they lie.
    pub fn place(&self, encoded: &mut Encoded, pixels: &[Arc<Framed>]) -> Result<Vec<Shown>, ApiError> {
        if encoded.images.is_empty() && pixels.is_empty() {
            return Ok(Vec::new());
        }
        let ([open, row, close], block) = (self.markers, self.framing.block);
        let lone = std::mem::take(&mut encoded.tokens);
        let (mut texts, mut shown) = (lone.split(|&token| token == row), Vec::new());
        let is_whole = texts.clone().count() == encoded.images.len() + 1 && encoded.images.len() <= Picture::MOST;
        if !is_whole || (0..pixels.len()).any(|number| !encoded.images.contains(&number)) {
            return Err(ApiError::invalid("could not process image, since the chat template does not keep its place"));
        }
        encoded.tokens.extend(texts.next().unwrap_or_default());
        for (own, text) in encoded.images.iter().filter_map(|&number| pixels.get(number)).zip(texts) {
            encoded.tokens.push(open);
            let (start, rows, columns) = (encoded.tokens.len(), own.pixels.height / block, own.pixels.width / block);
            encoded.tokens.extend(std::iter::repeat_n(row, rows * columns).chain([close]).chain(text.iter().copied()));
            shown.push(Shown::new(Picture { start, rows, columns, side: 1 }, own.clone(), self.colours.as_flattened()));
        }
        Ok(shown)
    }

    /// A session goes on past the limit, with a note for each image that no longer fits.
    fn drop_oldest(&self, messages: &mut [Message]) -> Result<(), ApiError> {
        let all = messages.iter().flat_map(|message| &message.images);
        if let Some(image) = all.clone().filter(|image| image.is_asked).nth(self.most_images) {
            return Err(refusal(image, format!("a request may have {} (--vision-max-images)", self.most_images)));
        }
        let (excess, reason) =
            (all.count().saturating_sub(self.most_images), format!("only the newest {} are shown", self.most_images));
        leave_notes(messages, std::iter::repeat_n(Some(reason), excess));
        Ok(())
    }

    /// No URL is begun once a request that `started` to fetch has had the time for one.
    fn bytes(&self, image: &Image, started: Instant) -> Readable<Vec<u8>> {
        let url = image.url.as_deref().ok_or("it has neither data nor a URL")?;
        if let Some(inline) = url.strip_prefix("data:") {
            let (_, data) = inline.split_once(";base64,").ok_or("its data must be base64")?;
            let data = Vec::from_iter(data.bytes().filter(|byte| !byte.is_ascii_whitespace()));
            return Ok(BASE64.decode(data).or(Err("its data is not valid base64"))?);
        }
        let fetcher = self.fetcher.as_ref();
        let fetcher = fetcher.ok_or("only inline data is read. Send it in base64, or start with --vision-urls")?;
        let fetched = if started.elapsed() < fetch::PATIENCE { fetcher.get(url) } else { Err(FetchError::Slow) };
        fetched.map_err(|error| error.to_string())
    }
}

/// An agent sends its history again, so only the question at hand is refused for an image.
fn unless_asked<T>(image: &Image, read: Readable<T>) -> Result<Readable<T>, ApiError> {
    match read {
        Err(reason) if image.is_asked => Err(refusal(image, reason)),
        read => Ok(read),
    }
}

/// Puts a note in place of each image for which `reasons` has one in its turn.
fn leave_notes(messages: &mut [Message], mut reasons: impl Iterator<Item = Option<String>>) {
    for Message { content, images, .. } in messages {
        let before = content.len();
        images.retain_mut(|image| {
            let moved = |at: usize| at + content.len() - before;
            image.note = moved(image.note.start)..moved(image.note.end);
            let Some(reason) = reasons.next().flatten() else { return true };
            content.replace_range(image.note.clone(), &format!("\n[image left out: {reason}]\n"));
            false
        });
    }
}

fn refusal(image: &Image, reason: impl std::fmt::Display) -> ApiError {
    let part = image.field.trim_end_matches(".type");
    ApiError::invalid(format!("could not process image {part}: {reason}")).about(part)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chat::Role;

    #[test]
    fn a_request_is_told_to_wait_while_others_hold_the_pixels_or_the_fetches() {
        let vision = Vision {
            framing: Framing { block: 8, least_area: 64, most_area: 1 << 16, pads: false },
            colours: [[0.5; 3]; 2],
            markers: [1, 2, 3],
            most_images: 1,
            tokens: 64,
            most_tokens_each: 64,
            fetcher: Some(Fetcher::public()),
            room: Room::default(),
        };
        let read = |url: &str| {
            let images = vec![Image { note: 0..0, url: Some(url.into()), field: "image".into(), is_asked: true }];
            vision.read(&mut [Message { images, ..Message::new(Role::User, "") }])
        };
        let is_busy = |url: &str| read(url).is_err_and(|error| format!("{error:?}").contains("server_busy"));
        let file = std::fs::read("tests/fixtures/images/small.png").unwrap();
        let inline = format!("data:image/png;base64,{}", BASE64.encode(file));

        let first = read(&inline).unwrap();
        let _rest = vision.room.pixels.hold(MOST_PIXEL_BYTES - first[0].pixels.rgb.len()).unwrap();
        assert!(is_busy(&inline));
        drop(first);
        let fetches = vision.room.fetching.hold(MOST_FETCHING).unwrap();
        // It is refused before any connection is tried.
        assert!(is_busy("no-url") && read(&inline).is_ok());
        drop(fetches);
        assert!(!is_busy("no-url"));
    }
}
