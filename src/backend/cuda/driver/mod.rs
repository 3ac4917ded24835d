//! The few objects of the CUDA driver that the backend uses, each freed when dropped.
//!
//! Every object keeps its context alive and makes it current before a call, so any thread may use it.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute, CUresult};

pub use self::nccl::{Nccl, keep_nccl_on_loopback};
pub use self::stream::{CudaStream, Gathering};
use crate::backend::gpu::OpenError;

/// The first driver that reads the PTX of CUDA 12.8.
const OLDEST_DRIVER: i32 = 12_080;

/// Calls the driver, and names the call if it fails.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: the library is present and new enough to have the function, which `Context::open` establishes first.
        // Each use in this module passes live handles, and pointers to memory of the size that the call is told.
        let status = unsafe { sys::$function($($argument),*) };
        check(stringify!($function), status)
    }};
}

mod nccl;
mod stream;

fn check(function: &str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => bail!("the GPU is out of memory"),
        _ => bail!("the CUDA driver failed in {function} with {status:?}"),
    }
}

/// A pointer that the driver lets any thread use.
#[derive(Clone, Copy)]
struct Handle<T>(T);
// SAFETY: the driver's API is thread-safe, but for graphs and pinned memory, which one runner owns.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

pub struct Context {
    device: sys::CUdevice,
    handle: Handle<sys::CUcontext>,
}

#[derive(Clone, Debug)]
pub struct Properties {
    pub name: String,
    pub capability: (usize, usize),
    pub multiprocessors: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    /// Whether its memory is the host's.
    pub integrated: bool,
}

impl Context {
    pub fn open(ordinal: usize) -> Result<Arc<Self>, OpenError> {
        // SAFETY: this only tries to load the driver's library, whose initialisers are sound.
        if !unsafe { sys::is_culib_present() } {
            return Err(OpenError::Absent("no NVIDIA driver is installed".into()));
        }
        // SAFETY: the library is present, and every version has this function.
        match unsafe { sys::cuInit(0) } {
            CUresult::CUDA_ERROR_STUB_LIBRARY => Err(OpenError::Absent("libcuda is a stub, not a driver".into())),
            CUresult::CUDA_ERROR_NO_DEVICE => Err(OpenError::Absent("the NVIDIA driver finds no card".into())),
            status => Ok(check("cuInit", status).and_then(|()| Self::retain(ordinal))?),
        }
    }

    fn retain(ordinal: usize) -> Result<Arc<Self>> {
        let (mut version, mut count, mut device, mut handle) = (0, 0, 0, null_mut());
        call!(cuDriverGetVersion(&mut version))?;
        let (major, minor) = (version / 1000, version % 1000 / 10);
        ensure!(
            version >= OLDEST_DRIVER,
            "the NVIDIA driver supports CUDA {major}.{minor}, and 12.8 is needed: install driver 570 or newer"
        );
        call!(cuDeviceGetCount(&mut count))?;
        ensure!(
            ordinal < count as usize,
            "there is no CUDA device {ordinal}: this machine has {count}, counted from 0"
        );
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        call!(cuDevicePrimaryCtxRetain(&mut handle, device))?;
        Ok(Arc::new(Self { device, handle: Handle(handle) }))
    }

    fn enter(&self) -> Result<()> {
        call!(cuCtxSetCurrent(self.handle.0))
    }

    pub fn properties(&self) -> Result<Properties> {
        let attribute = |attribute: Attribute| {
            let mut value = 0;
            call!(cuDeviceGetAttribute(&mut value, attribute, self.device)).map(|()| value as usize)
        };
        let mut name = [0u8; 256];
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, self.device))?;
        Ok(Properties {
            name: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned(),
            capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            integrated: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
        })
    }

    pub fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        self.enter()?;
        call!(cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok(free)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        _ = call!(cuDevicePrimaryCtxRelease_v2(self.device));
    }
}

pub struct Module {
    context: Arc<Context>,
    handle: Handle<sys::CUmodule>,
    shared_bytes: usize,
}

#[derive(Clone)]
pub struct Function {
    _module: Arc<Module>,
    handle: Handle<sys::CUfunction>,
    /// Of shared memory.
    declared_bytes: usize,
}

impl Module {
    /// The driver compiles the text for the card, and keeps the result in its cache on disk.
    pub fn compile(context: &Arc<Context>, ptx: &str) -> Result<Arc<Self>> {
        let (text, mut handle, shared_bytes) = (CString::new(ptx)?, null_mut(), context.properties()?.shared_bytes);
        context.enter()?;
        call!(cuModuleLoadData(&mut handle, text.as_ptr().cast()))?;
        Ok(Arc::new(Self { context: context.clone(), handle: Handle(handle), shared_bytes }))
    }

    /// A launch may give it all of the shared memory that it does not declare.
    pub fn function(self: &Arc<Self>, name: &str) -> Result<Function> {
        let (name, mut handle, mut declared) = (CString::new(name)?, null_mut(), 0);
        self.context.enter()?;
        call!(cuModuleGetFunction(&mut handle, self.handle.0, name.as_ptr()))?;
        call!(cuFuncGetAttribute(&mut declared, CUfunction_attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle))?;
        // Kernels can share a multiprocessor only if they divide it alike between shared memory and cache.
        for (attribute, value) in [
            (
                CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                self.shared_bytes as i32 - declared,
            ),
            (CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ] {
            call!(cuFuncSetAttribute(handle, attribute, value))?;
        }
        Ok(Function { _module: self.clone(), handle: Handle(handle), declared_bytes: declared as usize })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        _ = self.context.enter().and_then(|()| call!(cuModuleUnload(self.handle.0)));
    }
}
