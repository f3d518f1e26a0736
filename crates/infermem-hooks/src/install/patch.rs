//! Redirects an x86-64 function by replacing its first instructions with a jump.
//!
//! A five-byte jump reaches 2 GiB, so it lands on a page mapped nearby. That page holds a relay to
//! the detour, wherever that is, and a trampoline: the displaced instructions and a jump back.
//!
//! The jump is written in one aligned store, so a thread that enters the function sees all of it or
//! none. One danger remains: if the first instruction is shorter than the jump, a thread that has
//! just run it would go on in the middle of the jump. So the relay is put, if possible, at an
//! address that makes the jump's last bytes equal to the bytes that they replace.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::{ffi::c_int, io, ptr, slice};

use iced_x86::{BlockEncoder, Code, Decoder, Instruction, InstructionBlock};
use libc::{PROT_EXEC, PROT_READ, PROT_WRITE};

const PAGE_BYTES: usize = 4096;
const JUMP_BYTES: usize = 5;
/// `jmp [rip]`, which the address to jump to follows.
const FAR_JUMP: [u8; 6] = [0xff, 0x25, 0, 0, 0, 0];
const RELAY_BYTES: usize = 16;

/// A redirection that is ready, and has not yet touched the function.
pub(crate) struct Patch {
    function: usize,
    page: usize,
    /// Where the jump lands.
    relay: usize,
}

impl Patch {
    /// # Safety
    ///
    /// There must be a function of `len_bytes` at `function`, which is never unmapped.
    pub unsafe fn prepare(
        function: usize,
        len_bytes: usize,
        detour: usize,
    ) -> Result<Self, String> {
        if function % 8 + JUMP_BYTES > 8 {
            return Err(format!("a jump at {function:#x} cannot be written in one store"));
        }
        // SAFETY: the caller vouches for the extent.
        let code = unsafe { slice::from_raw_parts(function as *const u8, len_bytes) };
        let instructions = displace(code, function as u64)?;
        let page = map_near(function)?;
        let relay = map_matching(function, code, instructions[0].len()).unwrap_or(page);
        let patch = Self { function, page, relay };
        let block = InstructionBlock::new(&instructions, patch.trampoline() as u64);
        let moved = BlockEncoder::encode(64, block, 0).map_err(|error| error.to_string())?;

        let (jump, moved) = ([&FAR_JUMP[..], &detour.to_le_bytes()].concat(), moved.code_buffer);
        // SAFETY: the pages are ours and writable, and have room for these few instructions.
        unsafe {
            ptr::copy_nonoverlapping(jump.as_ptr(), relay as *mut u8, jump.len());
            ptr::copy_nonoverlapping(moved.as_ptr(), patch.trampoline() as *mut u8, moved.len());
            protect(relay, PROT_READ | PROT_EXEC)?;
            protect(page, PROT_READ | PROT_EXEC)?;
        }
        Ok(patch)
    }

    /// The address of code that does what the function did.
    pub fn trampoline(&self) -> usize {
        self.page + RELAY_BYTES
    }

    /// # Safety
    ///
    /// The detour must be able to stand in for the function. Unless the jump changes only the
    /// first instruction, no thread may be between two of the displaced ones.
    pub unsafe fn apply(self) -> Result<(), String> {
        let offset = self.function % 8;
        let distance = self.relay.wrapping_sub(self.function + JUMP_BYTES) as u32;
        // SAFETY: the page stays executable throughout, and the store is aligned, so another
        // thread sees the whole jump or none of it.
        unsafe {
            protect(self.function, PROT_READ | PROT_WRITE | PROT_EXEC)?;
            let word = AtomicU64::from_ptr((self.function - offset) as *mut u64);
            let mut bytes = word.load(SeqCst).to_le_bytes();
            bytes[offset] = 0xe9;
            bytes[offset + 1..offset + JUMP_BYTES].copy_from_slice(&distance.to_le_bytes());
            word.store(u64::from_le_bytes(bytes), SeqCst);
            protect(self.function, PROT_READ | PROT_EXEC)
        }
    }
}

/// The instructions that a jump at the start of `code` overwrites, then a jump to the rest.
fn displace(code: &[u8], start: u64) -> Result<Vec<Instruction>, String> {
    let mut decoder = Decoder::with_ip(64, code, start, 0);
    let mut displaced = Vec::new();
    while decoder.position() < JUMP_BYTES {
        let instruction = decoder.decode();
        if instruction.is_invalid() {
            let first = &code[..code.len().min(16)];
            return Err(format!("it is too short or cannot be decoded: {first:02x?}"));
        }
        displaced.push(instruction);
    }
    let rest = decoder.ip();
    // One instruction has no inside to jump to. It is also what an earlier patch looks like, and
    // what follows that may not decode.
    if displaced.len() > 1
        && decoder.iter().any(|later| (start..rest).contains(&later.near_branch_target()))
    {
        return Err("it jumps back into its first instructions".into());
    }
    let back = Instruction::with_branch(Code::Jmp_rel32_64, rest);
    displaced.push(back.map_err(|error| error.to_string())?);
    Ok(displaced)
}

/// Maps room for a relay that `function` can jump to by changing only its first instruction. Gives
/// `None` if any relay will do, or if those addresses are taken.
fn map_matching(function: usize, code: &[u8], first_len_bytes: usize) -> Option<usize> {
    if first_len_bytes >= JUMP_BYTES {
        return None;
    }
    // The distance's low bytes lie in the first instruction, and are ours to choose.
    let num_choices = 1 << (8 * (first_len_bytes - 1));
    let least = i32::from_le_bytes(code[1..JUMP_BYTES].try_into().ok()?) & -num_choices;
    let start = (function + JUMP_BYTES).checked_add_signed(least as isize)?;
    let choices = start..start + num_choices as usize;
    let mut relays = choices.filter(|&relay| relay == start || relay % PAGE_BYTES == 0);
    relays.find(|&relay| {
        let page = relay & !(PAGE_BYTES - 1);
        relay % PAGE_BYTES + RELAY_BYTES <= PAGE_BYTES
            && matches!(map_page(page, |given| given == page), Ok(Some(_)))
    })
}

/// Maps a writable page within 1 GiB of `address`, which leaves its library's data in reach too.
fn map_near(address: usize) -> Result<usize, String> {
    const REACH_BYTES: usize = 1 << 30;
    let distances = (0..REACH_BYTES).step_by(1 << 18);
    let hints = distances.flat_map(|by| [address.saturating_sub(by), address + by]);
    for hint in hints.map(|hint| hint & !(PAGE_BYTES - 1)) {
        if let Some(page) = map_page(hint, |page| page.abs_diff(address) <= REACH_BYTES)? {
            return Ok(page);
        }
    }
    Err(format!("no page is free within 1 GiB of {address:#x}"))
}

/// Asks for a writable page at `hint`, and keeps the one that it is given if that will do.
fn map_page(hint: usize, will_do: impl Fn(usize) -> bool) -> Result<Option<usize>, String> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: without `MAP_FIXED` this replaces nothing, and we unmap only what it gave.
    unsafe {
        let page = libc::mmap(hint as _, PAGE_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
        if page == libc::MAP_FAILED {
            return Err(format!("cannot map a page: {}", io::Error::last_os_error()));
        }
        if will_do(page as usize) {
            return Ok(Some(page as usize));
        }
        libc::munmap(page, PAGE_BYTES);
    }
    Ok(None)
}

/// # Safety
///
/// Nothing may need more than `protection` of the page that holds `address`.
unsafe fn protect(address: usize, protection: c_int) -> Result<(), String> {
    // SAFETY: the caller promises that nothing needs the access that this removes.
    match unsafe { libc::mprotect((address & !(PAGE_BYTES - 1)) as _, PAGE_BYTES, protection) } {
        0 => Ok(()),
        _ => Err(format!("the system forbids changing code: {}", io::Error::last_os_error())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Function = extern "C" fn(u32) -> u32;

    extern "C" fn double(x: u32) -> u32 {
        2 * x
    }

    fn load(code: &[u8]) -> usize {
        // Far from the heap, the libraries and a sanitizer's reservations.
        let page = map_near(1 << 45).unwrap();
        // SAFETY: the page is ours.
        unsafe {
            ptr::copy_nonoverlapping(code.as_ptr(), page as *mut u8, code.len());
            protect(page, PROT_READ | PROT_EXEC).unwrap();
        }
        page
    }

    /// Redirects to `double`, and gives the trampoline.
    fn redirect(function: usize, len_bytes: usize) -> Result<usize, String> {
        // SAFETY: every function here is a `Function` on a page of its own.
        unsafe {
            let patch = Patch::prepare(function, len_bytes, double as *const () as usize)?;
            let trampoline = patch.trampoline();
            patch.apply().map(|()| trampoline)
        }
    }

    fn call(function: usize, x: u32) -> u32 {
        // SAFETY: every function here is a `Function`.
        unsafe { std::mem::transmute::<usize, Function>(function)(x) }
    }

    #[test]
    fn a_displaced_load_still_finds_its_data() {
        // mov eax, [rip + 1]; ret; the number 42
        let function = load(&[0x8b, 0x05, 1, 0, 0, 0, 0xc3, 42, 0, 0, 0]);
        let original = redirect(function, 7).unwrap();
        assert_eq!((call(function, 4), call(original, 4)), (8, 42));
    }

    #[test]
    fn a_displaced_branch_goes_both_ways() {
        // test edi, edi; jz +3; mov eax, edi; ret; mov eax, 9; ret
        let function = load(&[0x85, 0xff, 0x74, 3, 0x89, 0xf8, 0xc3, 0xb8, 9, 0, 0, 0, 0xc3]);
        let original = redirect(function, 13).unwrap();
        assert_eq!((call(function, 4), call(original, 4), call(original, 0)), (8, 4, 9));
    }

    #[rstest::rstest]
    #[case(&[0x90])]
    #[case(&[0x66, 0x90])]
    #[case(&[0x0f, 0x1f, 0])]
    #[case(&[0x0f, 0x1f, 0x40, 0])]
    fn a_thread_past_the_first_instruction_carries_on(#[case] nop: &[u8]) {
        // The last byte under the jump puts the relay over 1 GiB below, where nothing is mapped,
        // and apart from the other cases'.
        let number = [0x80 + 4 * nop.len() as u8; 4];
        // nop; mov eax, number; ret
        let code = [nop, &[0xb8], &number, &[0xc3]].concat();
        let function = load(&code);
        let original = redirect(function, code.len()).unwrap();
        // SAFETY: it is on the same page.
        let rest = unsafe { slice::from_raw_parts((function + nop.len()) as *const u8, 6) };
        assert_eq!(rest, &code[nop.len()..]);
        assert_eq!((call(function, 4), call(original, 4)), (8, u32::from_le_bytes(number)));
    }

    #[test]
    fn a_second_patch_leads_to_the_first() {
        // mov eax, 9; ret
        let function = load(&[0xb8, 9, 0, 0, 0, 0xc3]);
        let (first, second) = (redirect(function, 6).unwrap(), redirect(function, 6).unwrap());
        assert_eq!((call(first, 4), call(second, 4)), (9, 8));
    }

    #[test]
    fn awkward_functions_are_refused_and_left_alone() {
        // mov eax, edi; ret
        let short = load(&[0x89, 0xf8, 0xc3]);
        assert!(redirect(short, 3).unwrap_err().contains("too short"));
        // xor eax, eax; again: inc eax; dec edi; jnz again; ret
        let looping = load(&[0x31, 0xc0, 0xff, 0xc0, 0xff, 0xcf, 0x75, 0xfa, 0xc3]);
        assert!(redirect(looping, 9).unwrap_err().contains("jumps back"));
        assert_eq!((call(short, 4), call(looping, 4)), (4, 4));
    }
}
