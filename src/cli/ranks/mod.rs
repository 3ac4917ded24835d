//! The flags that share one model among several processes, and how those find each other and part.

pub mod likeness;

use std::env;
use std::io::{ErrorKind, Write, stderr};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::RangedU64ValueParser;

use super::device::{Seat, within};
use crate::backend::ranks::{Ending, Meeting, Team};
use crate::backend::select::keep_ranks_on_loopback;
use crate::program::Rank;

const SECRET: &str = "TENSORFOLD_RANK_SECRET";
const SHORTEST_SECRET: usize = 16;
/// Tells a process that rank 0 started its rank and rank 0's port, as `RANK,PORT`.
const STARTED_AS: &str = "TENSORFOLD_STARTED_AS";
const USUAL_PORT: u16 = 29551;
/// How long a rank waits for the others to come.
const PATIENCE: Duration = Duration::from_mins(10);
/// How long a rank that has lost another gets to end by itself. It may be stuck in a driver.
const GRACE: Duration = Duration::from_secs(2);
pub const WATCH_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(next_help_heading = "Several GPUs")]
pub struct RankArgs {
    /// Share the model among N ranks, which changes no reply; without --master, on this machine's GPUs from --device on
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count())]
    tp: usize,
    /// This process's rank; 0 serves HTTP
    #[arg(long, value_name = "R", default_value_t = 0)]
    rank: usize,
    /// The address at which rank 0 waits for the others; off loopback, all need one TENSORFOLD_RANK_SECRET
    #[arg(long, value_name = "HOST")]
    master: Option<String>,
    /// Its port [default: 29551, or without --master any that is free]
    #[arg(long, value_name = "P")]
    master_port: Option<u16>,
}

pub fn count() -> RangedU64ValueParser<usize> {
    within(1..=Rank::MOST as u64)
}

/// Flags that have been checked.
pub struct Venue {
    pub seat: Seat,
    addresses: Vec<SocketAddr>,
    secret: String,
}

/// A rank's team, with any processes that it started.
pub struct Crew {
    pub team: Team,
    children: Vec<Child>,
    /// Whether a server will answer for a lost rank.
    is_attended: Arc<AtomicBool>,
}

impl RankArgs {
    /// No other thread may have started.
    pub fn venue(&self) -> Result<Venue> {
        let &Self { tp: count, rank: index, ref master, master_port } = self;
        ensure!(index < count, "--rank must be under --tp, which is {count}");
        ensure!(index == 0 || master.is_some(), "--rank {index} needs --master, the address of rank 0");
        let (mut rank, mut secret) = (Rank { index, count }, env::var(SECRET).unwrap_or_default());
        let addresses = match master.as_deref().filter(|_| count > 1) {
            Some(host) => (host.trim_matches(['[', ']']), master_port.unwrap_or(USUAL_PORT))
                .to_socket_addrs()
                .with_context(|| format!("cannot find --master {host}"))?
                .collect(),
            None => {
                let (index, port) = started_as().filter(|_| count > 1).unwrap_or((0, master_port.unwrap_or(0)));
                (rank.index, secret) = (index, if index == 0 { new_secret()? } else { secret });
                vec![SocketAddr::from((Ipv4Addr::LOCALHOST, port))]
            }
        };
        if addresses.iter().any(|address| !address.ip().is_loopback()) {
            ensure!(
                secret.len() >= SHORTEST_SECRET,
                "off loopback, every rank needs the same {SECRET}, of at least {SHORTEST_SECRET} characters. \
                 `openssl rand -hex 24` makes one"
            );
        } else if count > 1 {
            keep_ranks_on_loopback();
        }
        Ok(Venue { seat: Seat { rank, is_local: master.is_none() }, addresses, secret })
    }
}

impl Venue {
    /// Returns when all ranks have come. From then on, the loss of one ends this process, until it is attended.
    pub fn meet(&self) -> Result<Crew> {
        let (Seat { rank, is_local }, mut children) = (self.seat, Vec::new());
        let meeting = Meeting::new(rank, self.secret.as_bytes(), PATIENCE);
        let team = if rank.is_alone() {
            Team::default()
        } else if rank.index > 0 {
            (!is_local).then(|| eprintln!("Calling rank 0 at {}.", self.addresses[0]));
            meeting.visit(&self.addresses, !is_local)?
        } else {
            let listener = self.listen()?;
            let address = listener.local_addr()?;
            (!is_local).then(|| eprintln!("Waiting for the other ranks at {address}."));
            for index in (1..rank.count).filter(|_| is_local) {
                children.push(self.start(index, address.port())?);
            }
            let met = meeting.host(listener, || still_running(&mut children));
            met.inspect_err(|_| children.iter_mut().for_each(|child| _ = child.kill()))?
        };
        let crew = Crew { team, children, is_attended: Arc::default() };
        (!rank.is_alone()).then(|| crew.watch()).transpose()?;
        Ok(crew)
    }

    /// Ends one of several ranks at once: the usual exit takes down libraries that NCCL's threads are still using.
    pub fn leave(&self, outcome: Result<()>) -> Result<()> {
        if self.seat.rank.is_alone() { outcome } else { exit(outcome) }
    }

    fn listen(&self) -> Result<TcpListener> {
        TcpListener::bind(&self.addresses[..]).map_err(|error| match (error.kind(), self.addresses[0]) {
            (ErrorKind::AddrInUse, address) => anyhow!("{address} is already in use; choose another --master-port"),
            (_, address) => anyhow!("rank 0 cannot listen on {address}, which must be this machine's: {error}"),
        })
    }

    /// Runs this process's own command again, as another rank.
    fn start(&self, index: usize, port: u16) -> Result<Child> {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).stdin(Stdio::null()).stdout(Stdio::null());
        command.env(SECRET, &self.secret).env(STARTED_AS, format!("{index},{port}"));
        command.spawn().with_context(|| format!("cannot start rank {index}"))
    }
}

impl Crew {
    pub fn attend(&self) {
        self.is_attended.store(true, SeqCst);
    }

    /// Lets the other ranks go, and waits for those that it started. Fails if one was lost before.
    pub fn dismiss(mut self) -> Result<()> {
        self.team.soundness()?;
        self.team.end(Ending::Dismissed);
        self.children.iter_mut().zip(1..).try_for_each(|(child, index)| {
            let status = child.wait()?;
            ensure!(status.success(), "rank {index} ended with {status}");
            Ok(())
        })
    }

    fn watch(&self) -> Result<()> {
        let (team, is_attended) = (self.team.clone(), self.is_attended.clone());
        std::thread::Builder::new().name("ranks".into()).spawn(move || {
            while team.ending().is_none() {
                std::thread::sleep(WATCH_INTERVAL);
            }
            std::thread::sleep(GRACE);
            if matches!(team.ending(), Some(Ending::Failed(_))) && !is_attended.load(SeqCst) {
                exit(team.soundness())
            }
        })?;
        Ok(())
    }
}

fn exit(outcome: Result<()>) -> ! {
    let outcome = outcome.inspect_err(|error| _ = writeln!(stderr(), "error: {error:#}"));
    signal_hook::low_level::exit(outcome.is_err().into())
}

fn started_as() -> Option<(usize, u16)> {
    let text = env::var(STARTED_AS).ok()?;
    let (index, port) = text.split_once(',')?;
    index.parse().ok().zip(port.parse().ok())
}

fn new_secret() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("the system has no random numbers: {error}"))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

fn still_running(children: &mut [Child]) -> Result<()> {
    for (child, index) in children.iter_mut().zip(1..) {
        if let Some(status) = child.try_wait()? {
            bail!("rank {index} ended as it started, with {status}");
        }
    }
    Ok(())
}
