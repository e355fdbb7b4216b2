fn main() -> std::process::ExitCode {
    custos_reconstruct::main(std::env::args_os())
}
