//! Model checks and a simulation of kvferry's protocol core.
//!
//! There is no second description of the protocol here. Each rank of a [`World`] holds the core
//! that ships, and the world supplies what surrounds it: callers, links, copies, timers and faults.
//!
//! ```
//! use kvferry_models::{Case, World, catalog, draw};
//!
//! let world = World::new(catalog::named("mapped").unwrap());
//! let run = world.shortest_run(|state| state.shows(Case::Completed)).unwrap();
//! assert!(draw(world.scenario(), &world.trace(&run)).contains("Sealed"));
//! ```

mod action;
pub mod catalog;
mod check;
mod copy;
mod diagram;
pub mod groups;
pub mod links;
pub mod mutants;
mod pin;
pub mod polls;
mod property;
mod rank;
mod scenario;
pub mod schedule;
pub mod seeded;
pub mod sim;
mod table;
mod trace;
mod walk;
mod world;

pub use action::{Act, Action, Ending};
pub use check::{Report, Violation, check, find};
pub use diagram::draw;
pub use pin::pin;
pub use property::{Case, Property};
pub use rank::Lease;
pub use scenario::{Fault, Links, Receive, Scenario, TicketKind};
pub use trace::{Call, Request, Step};
pub use walk::{Walk, walk};
pub use world::{State, World};

/// The name of every property, in every family of models.
pub fn properties() -> Vec<&'static str> {
    let requests = Property::ALL.iter().map(|it| it.name());
    let links = links::LinkProperty::ALL.iter().map(|it| it.name());
    let others = [polls::PROPERTIES, groups::PROPERTIES, schedule::PROPERTIES].concat();
    requests.chain(links).chain(others).collect()
}
