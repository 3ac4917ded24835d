//! The rendezvous: each rank calls rank 0, and the two prove to each other that they have the secret.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::{Team, link};
use crate::program::Rank;

/// It changes with anything that is sent before the ranks compare their versions.
const GREETING: &[u8; 16] = b"tensorfold ranks";
const RETRY: Duration = Duration::from_millis(50);
/// For each step of a handshake. A caller that stalls holds up the others no longer.
const STEP: Duration = Duration::from_secs(3);

type Nonce = [u8; 32];
type Proof = [u8; 32];

pub struct Meeting {
    rank: Rank,
    key: Hmac<Sha256>,
    deadline: Instant,
}

impl Meeting {
    pub fn new(rank: Rank, secret: &[u8], patience: Duration) -> Self {
        let key = Hmac::new_from_slice(secret).expect("HMAC takes a key of any length");
        Self { rank, key, deadline: Instant::now() + patience }
    }

    /// As rank 0. A caller without the secret is turned away. `check` may give up the wait.
    pub fn host(&self, listener: TcpListener, mut check: impl FnMut() -> Result<()>) -> Result<Team> {
        let mut guests: Vec<(usize, TcpStream)> = Vec::new();
        listener.set_nonblocking(true)?;
        while let Some(missing) = (1..self.rank.count).find(|index| guests.iter().all(|(own, _)| own != index)) {
            check()?;
            ensure!(Instant::now() < self.deadline, "rank {missing} has not come to {}", listener.local_addr()?);
            let Ok((mut stream, from)) = listener.accept() else {
                std::thread::sleep(RETRY);
                continue;
            };
            match self.admit(&mut stream) {
                Ok(rank) => {
                    self.same_count(rank)?;
                    let is_new =
                        (1..rank.count).contains(&rank.index) && guests.iter().all(|&(own, _)| own != rank.index);
                    ensure!(is_new, "two processes came as rank {}", rank.index);
                    guests.push((rank.index, stream));
                }
                Err(error) => tracing::warn!("turned away {from}, which came to the ranks' port: {error:#}"),
            }
        }
        guests.sort_by_key(|&(index, _)| index);
        self.team(guests)
    }

    /// As any other rank. If it `may_be_early`, it calls until rank 0 listens at one of the `addresses`.
    pub fn visit(&self, addresses: &[SocketAddr], may_be_early: bool) -> Result<Team> {
        let mut tries = addresses.iter().cycle();
        let (mut stream, address) = loop {
            let address = tries.next().context("--master has no address")?;
            match TcpStream::connect_timeout(address, STEP) {
                Ok(stream) => break (stream, address),
                Err(_) if may_be_early && Instant::now() < self.deadline => std::thread::sleep(RETRY),
                Err(error) => bail!("rank 0 is not at {address}: {error}"),
            }
        };
        self.enter(&mut stream).with_context(|| format!("cannot join rank 0 at {address}"))?;
        self.team(vec![(0, stream)])
    }

    fn admit(&self, stream: &mut TcpStream) -> Result<Rank> {
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(STEP))?;
        let (nonces, [index, count]) = (greet(stream)?.concat(), read(stream)?);
        self.verify(&[&nonces, &[index, count]], read(stream)?)?;
        let own = [0, self.rank.count as u8];
        stream.write_all(&[&own[..], &self.sign(&[&nonces, &own])].concat())?;
        Ok(Rank { index: index.into(), count: count.into() })
    }

    fn enter(&self, stream: &mut TcpStream) -> Result<()> {
        // Others may be ahead in the queue.
        stream.set_read_timeout(Some(STEP * Rank::MOST as u32))?;
        let ([ours, theirs], own) = (greet(stream)?, [self.rank.index as u8, self.rank.count as u8]);
        let nonces = [theirs, ours].concat();
        stream.write_all(&[&own[..], &self.sign(&[&nonces, &own])].concat())?;
        let [_, count] = read(stream).context("it does not take this TENSORFOLD_RANK_SECRET")?;
        self.verify(&[&nonces, &[0, count]], read(stream)?)?;
        self.same_count(Rank { index: 0, count: count.into() })?;
        // Rank 0 starts its links when all have come.
        stream.set_read_timeout(Some(self.deadline.saturating_duration_since(Instant::now()).max(STEP)))?;
        ensure!(stream.peek(&mut [0]).is_ok_and(|read| read > 0), "it gave up before every rank had come");
        Ok(())
    }

    fn same_count(&self, Rank { index, count }: Rank) -> Result<()> {
        let Rank { index: own, count: ours } = self.rank;
        ensure!(count == ours, "the ranks differ in --tp: rank {own} has {ours}, and rank {index} has {count}");
        Ok(())
    }

    fn sign(&self, message: &[&[u8]]) -> Proof {
        self.key.clone().chain_update(message.concat()).finalize().into_bytes().into()
    }

    fn verify(&self, message: &[&[u8]], proof: Proof) -> Result<()> {
        let verdict = self.key.clone().chain_update(message.concat()).verify_slice(&proof);
        verdict.map_err(|_| anyhow!("its TENSORFOLD_RANK_SECRET differs"))
    }

    fn team(&self, streams: Vec<(usize, TcpStream)>) -> Result<Team> {
        let fate = Arc::default();
        Ok(Team { rank: self.rank, links: link::start(streams, &fate)?, fate })
    }
}

/// Returns this end's nonce, and then the other's.
fn greet(stream: &mut TcpStream) -> Result<[Nonce; 2]> {
    let mut own = Nonce::default();
    getrandom::fill(&mut own).map_err(|error| anyhow!("the system has no random numbers: {error}"))?;
    stream.write_all(&[&GREETING[..], &own].concat())?;
    ensure!(read(stream)? == *GREETING, "it is no rank of TensorFold");
    Ok([own, read(stream)?])
}

fn read<const N: usize>(stream: &mut TcpStream) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => anyhow!("it does not answer"),
        _ => anyhow!("it hung up"),
    })
}
