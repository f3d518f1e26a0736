//! The engine's program. Start reading at `lib.rs`.

fn main() -> std::process::ExitCode {
    infermem_engine::main()
}
