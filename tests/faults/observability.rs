//! What an operator sees: spans, the status dump and metrics.

use std::io::{Read, Seek};
use std::sync::Arc;

use crate::rig::*;

/// Runs a test alone, and hands `check` all that it logged.
fn logged(level: tracing::Level, test: impl FnOnce(), check: impl FnOnce(&str)) {
    alone(|| {
        let file = rustix::fs::memfd_create("log", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        let (mut file, mut log) = (Arc::new(std::fs::File::from(file)), String::new());
        tracing_subscriber::fmt().with_max_level(level).with_writer(file.clone()).init();
        test();
        file.rewind().and_then(|()| file.read_to_string(&mut log)).unwrap();
        check(&log);
    });
}

#[test]
fn each_request_has_a_span_with_its_outcome() {
    let test = || {
        let (ctx, decode) = (small(Backend::Tcp).start(), small(Backend::Tcp).start());
        transfer(&ctx, &decode, 41, FEW);
        drop(ctx[0].send(42, FEW));
    };
    logged(tracing::Level::DEBUG, test, |log| {
        for words in [
            ["kv_transfer{side=Ctx id=41 ", "completed bytes=15360"],
            ["kv_transfer{side=Gen id=41 ", "moved rank=0 backend=tcp bytes=15360"],
            ["kv_transfer{side=Gen id=41 ", "completed bytes=15360"],
            ["kv_transfer{side=Ctx id=42 ", "failed error=cancelled"],
        ] {
            let lines = log.lines().filter(|line| words.iter().all(|word| line.contains(word)));
            assert_eq!(lines.count(), 1, "{words:?} in\n{log}");
        }
    });
}

#[test]
fn strangers_share_one_line_of_the_log() {
    let test = || {
        let ctx = small(Backend::Tcp).with(|config| config.peer_timeout = SILENCE).start();
        for _ in 0..200 {
            let mut stranger = Mock::connect(ctx[0].address());
            stranger.write(b"GET / HTTP/1.1\r\n\r\n");
            stranger.hear_bye();
        }
        // This one lasts for several ticks, so the others have been logged when it ends.
        Mock::connect(ctx[0].address()).hear_bye();
        assert_eq!(closed(&ctx[0], Cause::Protocol), 200);
    };
    logged(tracing::Level::INFO, test, |log| {
        let count =
            |line: &str| line.split_once("count=")?.1.split(' ').next()?.parse::<u64>().ok();
        assert!(log.lines().map(|line| count(line).unwrap()).sum::<u64>() >= 200, "{log}");
        assert!(log.lines().count() < 50, "{log}");
    });
}

#[test]
fn the_status_says_what_a_request_waits_for_at_each_step() {
    let ((ctx, proxy), decode) = (proxied(&small(Backend::Tcp)), small(Backend::Tcp).start());
    let ((filled, fill), (cleared, clear)) = (Readiness::manual(), Readiness::manual());
    let request = SendRequest::new(7, ctx[0].prefill(7, FEW)).after(filled);
    let send = ctx[0].respond_and_send_async(request).unwrap();
    let request = decode[0].request(send.ticket(), FEW).after(cleared);
    let receive = decode[0].request_and_receive_async(request).unwrap();
    await_status(&ctx[0], "the cache to be marked ready");
    await_status(&decode[0], "its readiness event");
    proxy[0].hold(|_| true);
    clear.fire();
    await_status(&decode[0], "a connection to ctx");
    proxy[0].release();
    await_status(&decode[0], "an offer from ctx rank 0");
    proxy[0].hold(in_flight);
    fill.fire();
    await_status(&decode[0], "bytes from ctx rank 0");
    await_status(&ctx[0], "its read from gen rank 0");
    let dump = decode[0].status().to_string();
    let lines: Vec<_> = dump.lines().collect();
    assert_eq!(lines[0], "1 open requests, 1 links, 0 quarantined blocks");
    assert!(lines[1].starts_with("receive 7, open for ") && lines[1].ends_with("from ctx rank 0"));
    assert!(lines[2].starts_with(&format!("link to ctx rank 0 at {}: tcp", ctx[0].address())));
    proxy[0].release();
    complete(&ctx, &decode, vec![send], vec![receive]);
}

#[test]
fn metrics_count_bytes_latency_failures_and_blocks() {
    let (ctx, decode) = (small(Backend::Shm).start(), small(Backend::Shm).start());
    (1..=3).for_each(|id| drop(transfer(&ctx, &decode, id, FEW)));
    let (_open, declined) = (ctx[0].send(4, FEW), ctx[0].send(5, FEW));
    decode[0].decline(declined.ticket().clone());
    send_error(declined);
    let (sent, received) = (ctx[0].metrics(), decode[0].metrics());
    for side in [&sent.sends, &received.receives] {
        assert_eq!((side.completed, side.bytes, side.latency.count()), (3, 3 * 15_360, 3));
        assert_eq!(side.latency.buckets().map(|(_, count)| count).sum::<u64>(), 3);
        assert!(!side.latency.sum().is_zero());
    }
    assert_eq!((sent.sends.open, sent.sends.failed), (1, [(Cause::Declined, 1)].into()));
    assert_eq!((sent.usage.held, sent.usage.blocks, sent.quarantined_blocks), (4, 64, 0));
    assert_eq!((sent.links, sent.receives), (1, SideMetrics::default()));
}

/// A log's writer that calls kvferry, as an exporter of metrics might.
struct CallsBack(Arc<std::sync::OnceLock<Team>>, std::sync::mpsc::Sender<String>);

impl std::io::Write for CallsBack {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        self.0.get().into_iter().for_each(|team| drop(team[0].metrics()));
        let _ = self.1.send(String::from_utf8_lossy(line).into());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_subscriber_may_call_kvferry_and_hears_of_differing_aux_data() {
    alone(|| {
        let (decode, (lines, log)) =
            (Arc::new(std::sync::OnceLock::new()), std::sync::mpsc::channel());
        let seen = decode.clone();
        let writer = move || CallsBack(seen.clone(), lines.clone());
        let spans = tracing_subscriber::fmt::format::FmtSpan::FULL;
        tracing_subscriber::fmt()
            .with_max_level(tracing::Level::DEBUG)
            .with_span_events(spans)
            .with_writer(writer)
            .init();
        let ctx = small(Backend::Tcp).shape(1, 2).start();
        let decode = decode.get_or_init(|| small(Backend::Tcp).start());
        for (id, given, expected) in [(1, [vec![], vec![42]], 42), (2, [vec![41], vec![42]], 41)] {
            let sends = ctx.each_with(given.into(), |rank, tokens| {
                let mut aux = Aux::default();
                aux.first_tokens = tokens;
                rank.respond_and_send_async(
                    SendRequest::new(id, rank.prefill(id, FEW)).with_aux(aux),
                )
                .unwrap()
            });
            let received = decode[0].receive(sends[0].ticket(), FEW).wait().unwrap();
            assert_eq!(received.aux().first_tokens, [expected]);
            ctx.sent(sends);
        }
        let mut lines = std::iter::repeat_with(|| log.recv_timeout(PATIENCE).unwrap());
        let warning = lines.find(|line| line.contains("different aux data")).unwrap();
        assert!(warning.contains("WARN") && warning.contains("id=2"), "{warning}");
    });
}
