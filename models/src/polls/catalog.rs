//! The models of polls and reports.

use kvferry::RequestId;
use kvferry::Side::{Ctx, Gen};

use super::Allow::*;
use super::Case::*;
use super::Line::{Poll, Prepare, Reject, Submit, Wait, Watch};
use super::{Model, Spec};

const ALL: usize = usize::MAX;

const fn send(id: RequestId) -> Spec {
    Spec { side: Ctx, id, detached: false, busy: false }
}

const fn receive(id: RequestId) -> Spec {
    Spec { side: Gen, ..send(id) }
}

impl Spec {
    const fn detached(self) -> Self {
        Self { detached: true, ..self }
    }

    const fn busy(self) -> Self {
        Self { busy: true, ..self }
    }
}

/// Every model. In all of them, requests complete and bounds expire on each rank at any moment.
#[rustfmt::skip]
pub const MODELS: &[Model] = &[
    Model {
        name: "polls",
        bounds: "2 ranks, 2 sends that may fail, 2 polls, and waits in different orders",
        states: 109_325,
        scripts: &[
            &[Submit(send(1)), Submit(send(2)), Wait(1), Poll(Ctx, 1), Poll(Ctx, ALL), Wait(2)],
            &[Submit(send(1)), Submit(send(2)), Poll(Ctx, 1), Poll(Ctx, ALL), Wait(2), Wait(1)],
        ],
        options: &[Failures],
        reaches: &[PollAwaitsARank, EndedByATeammate],
    },
    Model {
        name: "polls-three",
        bounds: "3 ranks, 1 receive that may fail, and 1 poll that comes before it, after it or \
            after its wait",
        states: 154_708,
        scripts: &[
            &[Poll(Gen, 1), Submit(receive(1)), Wait(1)],
            &[Submit(receive(1)), Poll(Gen, 1), Wait(1)],
            &[Submit(receive(1)), Watch(1), Poll(Gen, 1)],
        ],
        options: &[Failures],
        reaches: &[PollAwaitsARank, EndedByATeammate],
    },
    Model {
        name: "polls-drops",
        bounds: "2 ranks, 2 sends whose handles are awaited, waited on or dropped at any moment, \
            and 1 poll",
        states: 1_532_884,
        scripts: &[
            &[Submit(send(1)), Submit(send(2)), Watch(2), Poll(Ctx, 1), Wait(1)],
            &[Submit(send(1)), Submit(send(2)), Poll(Ctx, 1), Wait(2), Wait(1)],
        ],
        options: &[Drops],
        reaches: &[UnreportableEnded, EndedAfterThePoll],
    },
    Model {
        name: "polls-idle",
        bounds: "2 ranks, 2 receives that may fail or be dropped; one rank never waits or polls",
        states: 2_795_914,
        scripts: &[
            &[Submit(receive(1)), Submit(receive(2)), Wait(2)],
            &[Submit(receive(1)), Submit(receive(2))],
        ],
        options: &[Failures, Drops, UnaskedRounds],
        reaches: &[],
    },
    Model {
        name: "polls-late",
        bounds: "2 ranks, 2 sends whose deadlines may pass, and 1 poll; one rank submits a send \
            only after the poll",
        states: 907_909,
        scripts: &[
            &[Submit(send(1)), Submit(send(2)), Poll(Ctx, ALL), Wait(1), Wait(2)],
            &[Submit(send(2)), Poll(Ctx, ALL), Submit(send(1)), Wait(2), Wait(1)],
        ],
        options: &[Deadlines, UnaskedRounds],
        reaches: &[MissedHere],
    },
    Model {
        name: "polls-prepare",
        bounds: "2 ranks, a prepare of 1 id, its rejection, a send and a poll; any call may be left",
        states: 152_574,
        scripts: &[&[Prepare(&[1]), Reject(1), Submit(send(2)), Poll(Ctx, 1)] as &[_]; 2],
        options: &[Leaving, UnaskedRounds],
        reaches: &[AskedSomeRanks, WithdrawnElsewhere, UnreportableEnded, LeftCallEnded],
    },
    Model {
        name: "polls-left",
        bounds: "2 ranks, a detached send and receive, and 3 polls, any of which may be left",
        states: 1_033_270,
        scripts: &[&[
            Submit(send(1).detached()), Submit(receive(2).detached()),
            Poll(Ctx, 1), Poll(Gen, ALL), Poll(Ctx, 0),
        ] as &[_]; 2],
        options: &[Leaving, UnaskedRounds],
        reaches: &[LeftCallEnded, EndedAfterThePoll],
    },
    Model {
        name: "polls-stop",
        bounds: "2 ranks that may stop, 1 send, a poll, a prepare and a wait",
        states: 89_046,
        scripts: &[&[Submit(send(1)), Poll(Ctx, 1), Prepare(&[2]), Wait(1)] as &[_]; 2],
        options: &[Stops],
        reaches: &[EndedByAStop],
    },
    Model {
        name: "polls-other-side",
        bounds: "2 ranks, 1 send, and polls of different sides",
        states: 5_313,
        scripts: &[
            &[Submit(send(1)), Poll(Ctx, 1), Wait(1)],
            &[Submit(send(1)), Poll(Gen, 1), Wait(1)],
        ],
        options: &[Failures, Leaving],
        reaches: &[OutOfStep, EndedByAStop],
    },
    Model {
        name: "polls-other-call",
        bounds: "3 ranks and 1 send: one rank polls, one prepares and one only waits",
        states: 13_554,
        scripts: &[
            &[Submit(send(1)), Wait(1), Poll(Ctx, 1)],
            &[Submit(send(1)), Poll(Ctx, 1), Wait(1)],
            &[Submit(send(1)), Prepare(&[2]), Wait(1)],
        ],
        options: &[],
        reaches: &[OutOfStep, EndedByAStop],
    },
    Model {
        name: "reports",
        bounds: "1 rank that may stop, 2 sends with one id, of which 1 is busy, and any calls",
        states: 7_870,
        scripts: &[&[Submit(send(1).busy()), Submit(send(1))]],
        options: &[Failures, Drops, AnyCalls, Leaving, Stops],
        reaches: &[Released, LateEvent],
    },
    Model {
        name: "reports-detached",
        bounds: "the same with detached sends, whose reports may be lost",
        states: 5_410,
        scripts: &[&[Submit(send(1).busy().detached()), Submit(send(1).detached())]],
        options: &[Failures, Drops, AnyCalls, Leaving, Stops, LostReports],
        reaches: &[KeptBack, LateEvent, ReportedAgain, IdReserved],
    },
    Model {
        name: "reports-quarantines",
        bounds: "1 rank, 2 busy receives, and any calls",
        states: 3_877,
        scripts: &[&[Submit(receive(1).busy()), Submit(receive(2).busy())]],
        options: &[Failures, AnyCalls],
        reaches: &[Released],
    },
    Model {
        name: "reports-independent",
        bounds: "1 independent rank, a prepare, a busy receive, 2 detached sends with the same id, \
            and any calls",
        states: 11_751,
        scripts: &[&[
            Prepare(&[2]), Submit(receive(1).busy()),
            Submit(send(1).detached()), Submit(send(1).detached()),
        ]],
        options: &[Independent, Failures, Drops, AnyCalls],
        reaches: &[Released, IdReserved],
    },
    Model {
        name: "reports-team",
        bounds: "2 ranks, 1 send that is busy on one of them, drops, and 2 polls",
        states: 843_334,
        scripts: &[
            &[Submit(send(1).busy()), Poll(Ctx, 1), Wait(1), Poll(Ctx, 0)],
            &[Submit(send(1)), Poll(Ctx, 1), Poll(Ctx, 0), Wait(1)],
        ],
        options: &[Failures, Drops],
        reaches: &[Released, LateEvent],
    },
    Model {
        name: "reports-team-detached",
        bounds: "the same with a detached send, whose report may be lost",
        states: 311_041,
        scripts: &[
            &[Submit(send(1).busy().detached()), Poll(Ctx, 1), Wait(1), Poll(Ctx, 0)],
            &[Submit(send(1).detached()), Poll(Ctx, 1), Poll(Ctx, 0)],
        ],
        options: &[Failures, LostReports, UnaskedRounds],
        reaches: &[KeptBack, LateEvent, ReportedAgain],
    },
];
