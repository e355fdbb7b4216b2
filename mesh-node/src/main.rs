fn main() -> std::process::ExitCode {
    custos_node::main(std::env::args_os())
}
