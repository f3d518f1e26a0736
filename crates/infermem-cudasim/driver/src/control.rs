//! The one export that NVIDIA's driver lacks: a line of text in, and lines of text out.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};

use crate::context::owned_by;
use crate::error::{self, OUT_OF_MEMORY, UNKNOWN};
use crate::exports::ENTRIES;
use crate::kernel_abi::RunKernel;
use crate::lookup::base_name;
use crate::module::Registration;
use crate::state::{self, State};
use crate::types::{self, CUresult};

/// A plan to fail calls.
pub struct Injection {
    /// How many matching calls succeed first.
    skip: u64,
    /// How many fail after those.
    times: u64,
    /// Zero leaves the choice to the call.
    code: CUresult,
    spare_releases: bool,
    only: Option<String>,
}

impl Injection {
    /// Counts a call, and gives its error if it is to fail.
    pub fn strikes(&mut self, name: &str) -> Option<CUresult> {
        let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
        let matches = match &self.only {
            Some(only) => only == name || only == base_name(name),
            // Whoever reports the failure needs these to name it.
            None => !name.starts_with("cuGetError"),
        };
        let releases = has(&[
            "Free",
            "Destroy",
            "Release",
            "Unmap",
            "Unregister",
            "Unload",
            "PopCurrent",
            "EndCapture",
        ]);
        if !matches || self.times == 0 || (self.spare_releases && releases) {
            return None;
        }
        if self.skip > 0 {
            self.skip -= 1;
            return None;
        }
        self.times -= 1;
        let allocates =
            has(&["cuMemAlloc", "cuMemHostAlloc", "cuMemCreate", "cuMemAddressReserve"]);
        Some(match self.code {
            0 if allocates => OUT_OF_MEMORY,
            0 => UNKNOWN,
            code => code,
        })
    }
}

/// Passes the answer to `request` to `reply`. False if the request is not understood.
///
/// # Safety
///
/// `request` is a C string, and `reply` can be called with `data`. The address in a `kernel` request
/// is that of a [`RunKernel`].
#[unsafe(no_mangle)]
unsafe extern "C" fn cudasim_control(
    request: *const c_char,
    reply: unsafe extern "C" fn(*mut c_void, *const u8, usize),
    data: *mut c_void,
) -> bool {
    // SAFETY: the caller passes the request as a C string.
    let request = unsafe { CStr::from_ptr(request) }.to_string_lossy();
    let Some(answer) = answer(&request.split(' ').collect::<Vec<_>>()) else { return false };
    // SAFETY: the caller passes a `reply` that expects this `data` and a text.
    unsafe { reply(data, answer.as_ptr(), answer.len()) };
    true
}

fn answer(request: &[&str]) -> Option<String> {
    if request == ["take-library-names"] {
        return Some(take_library_names().to_string());
    }
    let mut state = state::lock();
    match *request {
        ["reset", seed] => {
            *state = State { watched: state.watched, ..State::new(seed.parse().ok()?) }
        }
        ["version", version] => state.version = version.parse().ok()?,
        ["devices", count] => state.device_count = count.parse().ok()?,
        ["memory", bytes] => state.device_bytes = bytes.parse().ok()?,
        ["patience", ms] => state.patience_ms = ms.parse().ok()?,
        ["attribute", attribute, value] => {
            state.attributes.insert(attribute.parse().ok()?, value.parse().ok()?);
        }
        ["fail", skip, times, code, spare_releases, only] => {
            let exists = |name| ENTRIES.iter().any(|e| e.name == name || base_name(e.name) == name);
            state.injection = Some(Injection {
                skip: skip.parse().ok()?,
                times: times.parse().ok()?,
                code: code.parse().ok()?,
                spare_releases: spare_releases.parse().ok()?,
                only: if only.is_empty() {
                    None
                } else {
                    Some(exists(only).then(|| only.to_owned())?)
                },
            });
            state.failed_calls.clear();
        }
        ["kernel", name, run, number, ref sizes @ ..] => {
            // SAFETY: whoever sends this request promises the address of a `RunKernel`.
            let run =
                unsafe { std::mem::transmute::<usize, Option<RunKernel>>(run.parse().ok()?) }?;
            let parameter_bytes =
                sizes.iter().map(|size| size.parse().ok()).collect::<Option<_>>()?;
            let registration = Registration { run, number: number.parse().ok()?, parameter_bytes };
            state.kernels.insert(name.to_owned(), registration);
        }
        ["stop-failing"] => state.injection = None,
        ["failed"] => return Some(state.failed_calls.join("\n")),
        ["calls"] => return Some(state.total_calls.to_string()),
        ["calls", name] => {
            let forms = ENTRIES.iter().filter(|e| e.name == name || base_name(e.name) == name);
            let counts = forms.map(|entry| state.calls.get(entry.name).copied().unwrap_or(0));
            return Some(counts.reduce(|a, b| a + b)?.to_string());
        }
        ["spinning-waits"] => return Some(state.spinning_waits.to_string()),
        ["pending"] => {
            return Some(state.streams.values().map(|s| s.queue.len()).sum::<usize>().to_string());
        }
        ["drain"] => {
            let tails = state.tails(|_| true);
            while state.step_towards(&tails) {}
        }
        ["live"] => return Some(live(&state).join("\n")),
        ["abandoned"] => return Some(state.abandoned.join("\n")),
        ["violations"] => return Some(state.violations.join("\n")),
        ["take-violations"] => return Some(std::mem::take(&mut state.violations).join("\n")),
        ["describe"] => {
            let functions: String = ENTRIES.iter().map(|entry| entry.describe()).collect();
            return Some(functions + &types::describe() + &error::describe());
        }
        _ => return None,
    }
    Some(String::new())
}

pub fn live(state: &State) -> Vec<String> {
    let mut lines = owned_by(state, None);
    lines.extend(state.contexts.keys().map(|handle| format!("Context {handle} 0")));
    lines.extend(
        state.reservations.iter().map(|(at, (bytes, _))| format!("Reservation {at} {bytes}")),
    );
    lines.extend(state.graphs.keys().map(|handle| format!("Graph {handle} 0")));
    let held = state.physical.iter().filter(|(_, physical)| !physical.released);
    lines.extend(held.map(|(handle, physical)| format!("Physical {handle} {}", physical.bytes)));
    lines
}

/// Opens this library by each of its names, and says whether they all led here.
///
/// The loader searches this library's own folder for them, sees a file that it has loaded, and from
/// then on answers anyone who asks for those names with it.
fn take_library_names() -> bool {
    type Open = unsafe extern "C" fn(*const c_char, libc::c_int) -> *mut c_void;
    [c"libcuda.so", c"libcuda.so.1"].iter().all(|name| {
        // SAFETY: the names are C strings, libc has a `dlopen` of this type, and the symbol is only
        // compared.
        unsafe {
            // The folder searched is the caller's, so this must not go through a sanitizer's wrapper.
            let open = libc::dlsym(libc::RTLD_NEXT, c"dlopen".as_ptr());
            let open = std::mem::transmute::<*mut c_void, Open>(open);
            let library = open(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
            !library.is_null()
                && libc::dlsym(library, c"cudasim_control".as_ptr())
                    == cudasim_control as *mut c_void
        }
    })
}
