//! `kvferry doctor`: which back ends work here.

use kvferry::Backend;
use serde_json::json;

use crate::exit::Summary;

pub fn run() -> Summary {
    let version = env!("CARGO_PKG_VERSION");
    let (mut text, mut backends) = (format!("kvferry {version}\n"), serde_json::Map::new());
    for &backend in Backend::ALL {
        let probed = kvferry::probe(backend);
        let usable = probed.is_ok();
        let detail = probed.unwrap_or_else(|error| error.detail().into());
        text += &format!("{backend:5} {:9} {detail}\n", if usable { "usable" } else { "unusable" });
        backends.insert(backend.name().into(), json!({ "usable": usable, "detail": detail }));
    }
    Summary { text, json: json!({ "version": version, "backends": backends }), failure: None }
}
