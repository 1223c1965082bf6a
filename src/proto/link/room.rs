//! Who gets a link's place when a rank is at `max_peers` (R42).

use super::{LinkCore, LinkOutputs};

impl LinkCore {
    /// Lets queued callers and dials in as idle links give way, and refuses the rest.
    pub(super) fn make_room(&mut self, out: &mut LinkOutputs) {
        loop {
            let Self { connections, teams, .. } = self;
            let queued = connections.queued() + teams.queued();
            if queued == 0 {
                return;
            }
            if connections.has_room() {
                if !teams.dial_queued(connections, out) {
                    connections.welcome_queued(out);
                }
            } else if teams.close_idlest(connections, out) {
            } else if connections.unanswered() >= queued {
                return;
            } else if !connections.ask_idlest(out) && !connections.refuse_queued(out) {
                teams.refuse_queued(connections, out);
            }
        }
    }

    /// Has one idle link give way, so that the next try finds a descriptor.
    pub(super) fn relieve(&mut self, out: &mut LinkOutputs) {
        if !self.teams.close_idlest(&mut self.connections, out) {
            self.connections.ask_idlest(out);
        }
    }
}
