//! Runs a program so that, to whoever signals us or waits for us, we seem to be it.

#![allow(unsafe_code)]

use std::{
    ffi::c_int,
    io, mem,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Command, ExitCode, ExitStatus},
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use libc::{SIGABRT, SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

/// What our caller does with `SIGPIPE`. Rust ignores it before `main` and resets it in children, so
/// it is noted earlier still. A service under systemd, for one, counts on its being ignored.
static INHERITED_SIGPIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = note_sigpipe;

extern "C" fn note_sigpipe() {
    // SAFETY: zeroes are a valid `sigaction`, and this only reads the current one.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGPIPE, ptr::null(), &mut action);
        INHERITED_SIGPIPE.store(action.sa_sigaction, Relaxed);
    }
}

/// Runs the program to its end, forwarding signals, and gives its process id and status. Those
/// signals stay blocked afterwards, so that a second Ctrl-C does not cut the report short.
pub fn run(mut command: Command) -> io::Result<(u32, ExitStatus)> {
    let named = [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGABRT];
    let real_time = libc::SIGRTMIN()..=libc::SIGRTMAX();
    let awaited = set_of(&Vec::from_iter(named.into_iter().chain(real_time)));
    let mut inherited_mask = set_of(&[]);
    // SAFETY: the sets are valid, and the closure makes only calls that are safe after a fork.
    unsafe {
        libc::sigprocmask(libc::SIG_BLOCK, &awaited, &mut inherited_mask);
        // Were it ignored, the program's status would be discarded.
        let inherited_action = libc::signal(SIGCHLD, libc::SIG_DFL);
        command.pre_exec(move || {
            libc::signal(SIGCHLD, inherited_action);
            libc::signal(libc::SIGPIPE, INHERITED_SIGPIPE.load(Relaxed));
            // The one signal that cannot be forwarded.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            libc::sigprocmask(libc::SIG_SETMASK, &inherited_mask, ptr::null_mut());
            Ok(())
        });
    }
    let mut child = command.spawn()?;
    let pid = child.id() as libc::pid_t;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok((child.id(), status));
        }
        // SAFETY: zeroes are a valid `siginfo_t`, and the child is not yet reaped, so its id is
        // still its own.
        unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            let signal = libc::sigwaitinfo(&awaited, &mut info);
            // The terminal's keys signal the whole group, so the program has those already.
            let is_key = info.si_code == libc::SI_KERNEL && matches!(signal, SIGINT | SIGQUIT);
            if signal > 0 && signal != SIGCHLD && !is_key && info.si_pid() != pid {
                libc::kill(pid, signal);
            }
        }
    }
}

/// Gives the program's exit code, or dies of the signal that killed it.
pub fn pass_on(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    // SAFETY: these calls touch no memory but the set.
    unsafe {
        // A core dump of ours would overwrite the program's.
        libc::prctl(libc::PR_SET_DUMPABLE, 0 as libc::c_ulong);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &set_of(&[signal]), ptr::null_mut());
        libc::raise(signal);
    }
    // A container's first process survives that.
    ExitCode::from(128 + signal as u8)
}

fn set_of(signals: &[c_int]) -> libc::sigset_t {
    // SAFETY: zeroes are a valid set.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}
