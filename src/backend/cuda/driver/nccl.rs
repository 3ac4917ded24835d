//! NCCL, which is loaded only when ranks join. cudarc's loader does not know the name under which it is installed
//! without its headers, so its few functions are declared here.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Once};

use anyhow::{Context as _, Result, bail, ensure};
use cudarc::driver::sys::CUstream;
use libloading::Library;

use super::{Context, Handle};
use crate::backend::gpu::Address;
use crate::backend::ranks::Team;

const LIBRARY: &str = "libnccl.so.2";
const FLOAT32: c_int = 7;

type Comm = *mut c_void;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

#[derive(Clone, Copy)]
struct Functions {
    version: unsafe extern "C" fn(*mut c_int) -> c_int,
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int) -> c_int,
    all_gather: unsafe extern "C" fn(Address, Address, usize, c_int, Comm, CUstream) -> c_int,
    async_error: unsafe extern "C" fn(Comm, *mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Comm) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// Calls NCCL, and names the call if it fails.
macro_rules! nccl {
    ($functions:expr, $function:ident($($argument:expr),*)) => {{
        // SAFETY: the library is never unloaded. Each use passes a communicator that has not been aborted, and pointers
        // to memory of the size that the call is told.
        let status = unsafe { ($functions.$function)($($argument),*) };
        $functions.check(stringify!($function), status)
    }};
}

impl Functions {
    fn load() -> Result<Self> {
        // SAFETY: NCCL's initialisers are sound, and every version 2 has these functions with these signatures.
        unsafe {
            let library = Library::new(LIBRARY).with_context(|| {
                format!("--tp needs NCCL: install libnccl2, or put the folder of {LIBRARY} in LD_LIBRARY_PATH")
            })?;
            let library = Box::leak(Box::new(library));
            Ok(Self {
                version: *library.get("ncclGetVersion")?,
                unique_id: *library.get("ncclGetUniqueId")?,
                init_rank: *library.get("ncclCommInitRank")?,
                all_gather: *library.get("ncclAllGather")?,
                async_error: *library.get("ncclCommGetAsyncError")?,
                abort: *library.get("ncclCommAbort")?,
                error_string: *library.get("ncclGetErrorString")?,
            })
        }
    }

    fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a constant string for any status.
        let reason = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        bail!("NCCL failed in {function}: {reason}")
    }
}

/// A communicator over a team's GPUs. It lasts as long as the process.
pub struct Nccl {
    functions: Functions,
    comm: Handle<Comm>,
    team: Team,
    aborted: Once,
}

impl Nccl {
    /// All of the team call it together.
    pub fn join(context: &Arc<Context>, team: &Team) -> Result<Self> {
        let (mut version, mut id, mut comm) = (0, UniqueId([0; _]), null_mut());
        let functions = team.together(Functions::load().and_then(|functions| {
            nccl!(functions, version(&mut version))?;
            team.leads().then(|| nccl!(functions, unique_id(&mut id))).transpose()?;
            context.enter().map(|()| functions)
        }))?;
        let name = format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100);
        team.agree(&[("their version of NCCL", name)])?;
        id.0 = team.gather(&id.0)?[0][..].try_into()?;
        let rank = team.rank();
        // The others would wait for a rank that fails here.
        nccl!(functions, init_rank(&mut comm, rank.count as c_int, id, rank.index as c_int))
            .context("each rank needs a GPU of its own, and a way to the others. NCCL_DEBUG=WARN tells more")
            .inspect_err(|error| team.fail(error))?;
        // NCCL's own threads go on using it.
        std::mem::forget(context.clone());
        Ok(Self { functions, comm: Handle(comm), team: team.clone(), aborted: Once::new() })
    }

    /// In place, with a parcel of so many `values` for each rank from `start`.
    pub fn gather(&self, start: Address, values: usize, stream: CUstream) -> Result<()> {
        self.soundness()?;
        let own = start + (4 * values * self.team.rank().index) as u64;
        nccl!(self.functions, all_gather(own, start, values, FLOAT32, self.comm.0, stream))
    }

    /// Fails once a rank is lost, for whose part a kernel would wait for ever. That kernel is then ended.
    pub fn soundness(&self) -> Result<()> {
        let sound = self.team.soundness().and_then(|()| {
            ensure!(!self.aborted.is_completed(), "NCCL has failed");
            let mut status = 0;
            nccl!(self.functions, async_error(self.comm.0, &mut status))?;
            self.functions.check("a gather", status)
        });
        sound.inspect_err(|_| self.abort())
    }

    /// On a thread of its own, since it waits for every graph that uses the communicator to be dropped.
    fn abort(&self) {
        let (functions, comm) = (self.functions, self.comm);
        self.aborted.call_once(|| {
            _ = std::thread::Builder::new().name("nccl".into()).spawn(move || {
                let comm = comm;
                nccl!(functions, abort(comm.0))
            });
        });
    }
}

/// Keeps NCCL's own sockets on loopback, unless the user has chosen. No other thread may have started.
pub fn keep_nccl_on_loopback() {
    const VARIABLE: &str = "NCCL_SOCKET_IFNAME";
    if std::env::var_os(VARIABLE).is_none() {
        // SAFETY: the process has one thread.
        unsafe { std::env::set_var(VARIABLE, "lo") };
    }
}
