//! What kvferry promises, checked through its public interface.

#[path = "../support/mod.rs"]
mod support;

use kvferry::{Backend, Element, Geometry};
use support::{Spec, transfer};

#[test]
fn a_request_moves_between_teams() {
    let model = Geometry::attention(4, 4, 16, Element::Bf16);
    for backend in [Backend::Tcp, Backend::Shm] {
        let ctx = Spec::new(&model).shape(2, 2).over(backend).start();
        let decode = Spec::new(&model).shape(4, 1).start_builtin();
        assert_eq!(transfer(&ctx, &decode, 1, 30)[0][0].backend, backend);
    }
}
