//! A connection between rank 0 and another rank. It notices within seconds that the other end has gone.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::Builder;
use std::time::Duration;

use anyhow::Result;

use super::{Ending, Fate};

const PULSE: Duration = Duration::from_secs(1);
/// A process that ends is noticed at once. This is for a machine, or a cable.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

/// A frame is this byte, a length in eight, and that many bytes.
#[derive(Clone, Copy)]
pub enum Frame {
    Data,
    Pulse,
    Stop,
    Dismissed,
    Failed,
}

impl Frame {
    const ALL: [Self; 5] = [Self::Data, Self::Pulse, Self::Stop, Self::Dismissed, Self::Failed];
}

pub struct Link {
    socket: Arc<Socket>,
    inbox: Mutex<Receiver<Vec<u8>>>,
}

struct Socket {
    stream: TcpStream,
    /// Held while a frame is written.
    turn: Mutex<()>,
}

/// Starts a link on each stream, which leads to the rank beside it. When one ends, so do the others.
pub fn start(streams: Vec<(usize, TcpStream)>, fate: &Arc<Fate>) -> Result<Arc<[Link]>> {
    let (mut links, mut readers) = (Vec::new(), Vec::new());
    for (peer, stream) in streams {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(LONGEST_SILENCE))?;
        stream.set_write_timeout(Some(LONGEST_SILENCE))?;
        let (sender, inbox) = channel();
        readers.push((peer, stream.try_clone()?, sender));
        links.push(Link { socket: Arc::new(Socket { stream, turn: Mutex::new(()) }), inbox: Mutex::new(inbox) });
    }
    let links: Arc<[Link]> = links.into();
    for (link, (peer, stream, sender)) in links.iter().zip(readers) {
        let (socket, all, fate) = (Arc::downgrade(&link.socket), Arc::downgrade(&links), fate.clone());
        Builder::new().name("pulse".into()).spawn(move || pulse(&socket))?;
        Builder::new().name("link".into()).spawn(move || {
            let ending = listen(stream, &sender, &fate).unwrap_or_else(|error| lost(peer, &error));
            let ending = fate.ending.get_or_init(|| ending);
            all.upgrade().iter().flat_map(|all| all.iter()).for_each(|link| link.close(ending));
        })?;
    }
    Ok(links)
}

impl Link {
    pub fn send(&self, frame: Frame, bytes: &[u8]) -> io::Result<()> {
        self.socket.send(frame, bytes)
    }

    /// None once the link has ended, and all that came before has been taken.
    pub fn receive(&self) -> Option<Vec<u8>> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner).recv().ok()
    }

    pub fn close(&self, ending: &Ending) {
        _ = match ending {
            Ending::Dismissed => self.send(Frame::Dismissed, &[]),
            Ending::Failed(reason) => self.send(Frame::Failed, reason.as_bytes()),
        };
        _ = self.socket.stream.shutdown(Shutdown::Both);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        _ = self.socket.stream.shutdown(Shutdown::Both);
    }
}

impl Socket {
    fn send(&self, frame: Frame, bytes: &[u8]) -> io::Result<()> {
        let whole = [&[frame as u8][..], &(bytes.len() as u64).to_le_bytes(), bytes].concat();
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        // Part of a frame may have gone.
        (&self.stream).write_all(&whole).inspect_err(|_| _ = self.stream.shutdown(Shutdown::Both))
    }
}

fn pulse(socket: &Weak<Socket>) {
    while socket.upgrade().is_some_and(|socket| socket.send(Frame::Pulse, &[]).is_ok()) {
        std::thread::sleep(PULSE);
    }
}

fn listen(stream: TcpStream, inbox: &Sender<Vec<u8>>, fate: &Fate) -> io::Result<Ending> {
    let mut reader = BufReader::new(stream);
    loop {
        let (mut header, mut bytes) = ([0; 9], Vec::new());
        reader.read_exact(&mut header)?;
        let [kind, len @ ..] = header;
        let len = u64::from_le_bytes(len);
        if (reader.by_ref().take(len).read_to_end(&mut bytes)? as u64) < len {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        match Frame::ALL.get(usize::from(kind)).ok_or(ErrorKind::InvalidData)? {
            Frame::Data => _ = inbox.send(bytes),
            Frame::Pulse => {}
            Frame::Stop => fate.is_stop_wanted.store(true, SeqCst),
            Frame::Dismissed => return Ok(Ending::Dismissed),
            Frame::Failed => return Ok(Ending::Failed(String::from_utf8_lossy(&bytes).replace(char::is_control, " "))),
        }
    }
}

fn lost(peer: usize, error: &io::Error) -> Ending {
    Ending::Failed(match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => format!("rank {peer} has gone"),
        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
            format!("rank {peer} has been silent for {} s", LONGEST_SILENCE.as_secs())
        }
        _ => format!("the link to rank {peer} failed: {error}"),
    })
}
