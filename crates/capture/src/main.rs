fn main() -> std::process::ExitCode {
    custos_capture::main(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/capture.o")))
}
