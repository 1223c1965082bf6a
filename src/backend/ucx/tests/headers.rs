//! Our declarations against UCX's real headers.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use crate::backend::ucx::sys::*;

/// Whether a C compiler that has read UCX's headers agrees that each expression has its value.
fn compiler_agrees(facts: &[(String, i64)]) -> bool {
    let mut source =
        String::from("#include <stddef.h>\n#include <ucm/api/ucm.h>\n#include <ucp/api/ucp.h>\n");
    for (expression, value) in facts {
        source += &format!("_Static_assert((long)({expression}) == {value}, \"differs\");\n");
    }
    let headers = std::env::var_os("KVFERRY_UCX_INCLUDE").unwrap_or("/usr/include".into());
    assert!(std::path::Path::new(&headers).join("ucp/api/ucp.h").exists(), "none in {headers:?}");
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-", "-I"])
        .arg(headers)
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    compiler.wait().unwrap().success()
}

#[test]
#[ignore = "needs UCX's headers and a C compiler"]
fn declarations_match_the_headers() {
    let pointer = size_of::<Handle>();
    let whole_fields = [
        ("ucp_err_handler_t", "cb", offset_of!(ErrorHandler, cb), pointer),
        ("ucp_err_handler_t", "arg", offset_of!(ErrorHandler, arg), pointer),
        ("ucp_am_recv_param_t", "recv_attr", offset_of!(MessageInfo, recv_attr), size_of::<u64>()),
        ("ucp_dt_iov_t", "buffer", offset_of!(Run, buffer), pointer),
        ("ucp_dt_iov_t", "length", offset_of!(Run, length), size_of::<usize>()),
    ];
    let mut facts: Vec<_> = CONSTANTS.iter().map(|&(name, value)| (name.into(), value)).collect();
    for &(name, field, offset, size) in FIELDS.iter().chain(&whole_fields) {
        facts.push((format!("offsetof({name}, {field})"), offset as i64));
        facts.push((format!("sizeof((({name} *)0)->{field})"), size as i64));
    }
    facts.push(("sizeof(ucs_status_t)".into(), size_of::<UcsStatus>() as i64));
    facts.push(("sizeof(ucp_dt_iov_t)".into(), size_of::<Run>() as i64));
    assert!(compiler_agrees(&facts));
}
