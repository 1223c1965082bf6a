//! The example fails on a wrong token or a leaked block, so running it is its test.

#[test]
fn answers_equal_those_of_one_process_and_no_block_leaks() {
    let output = std::process::Command::new(env!("CARGO_BIN_EXE_kvferry-engine")).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{said}{}", String::from_utf8_lossy(&output.stderr));
    assert!(said.contains("aborted after") && said.ends_with("every block is free.\n"), "{said}");
}
