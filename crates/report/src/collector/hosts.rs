//! The exchanges and jobs for hosts that come and go.

use anyhow::Result;
use custos_evidence::pass::Pass;
use custos_evidence::{Name, NodeId, Signed};
use custos_protocol::machine::Next;
use custos_protocol::wire::Request;

use super::{Context, Step};
use crate::hosts::{HostTask, Retired};

pub(super) fn review(cx: &mut Context<'_>) {
    let (fleet, me) = (&cx.state.roster.fleet, cx.state.key.public());
    let is_delegate = fleet.roster().delegate().is_some_and(|delegate| delegate.key == me);
    let tasks = cx.state.report.poll_hosts(is_delegate && !cx.state.is_closing_hosts, fleet, cx.now);
    start(cx, tasks);
}

pub(super) fn wake_those_wanted(cx: &mut Context<'_>) {
    let tasks = cx.state.report.take_wanted_hosts();
    start(cx, tasks);
}

fn start(cx: &mut Context<'_>, tasks: Vec<HostTask>) {
    for task in tasks {
        match task {
            HostTask::Close(partings) => {
                cx.state.is_closing_hosts = true;
                cx.start("closing hosts", |cx| {
                    cx.try_job(
                        move |work| work.host.close(&partings),
                        |cx, closed| {
                            cx.state.is_closing_hosts = false;
                            closed.and(Next::end())
                        },
                    )
                });
            }
            HostTask::Wake { name, may_have_pass } => cx.start("waking a host", |cx| wake(cx, name, may_have_pass)),
            HostTask::Retire(files) => cx.start("retiring hosts", |cx| retire(cx, files)),
            HostTask::Tour(leg) => {
                let roster = cx.state.roster();
                cx.start("a tour", |cx| {
                    cx.try_job(
                        move |work| leg.run(&roster.fleet, work.host.retired_hosts()?),
                        |cx, toured| {
                            let may_go_on = cx.state.report.handle_tour(toured);
                            cx.state.follow_hosts();
                            let next =
                                may_go_on.then(|| cx.state.report.next_leg(&cx.state.roster.fleet, cx.now.monotonic));
                            start(cx, Vec::from_iter(next.flatten().map(HostTask::Tour)));
                            Next::end()
                        },
                    )
                });
            }
        }
    }
}

/// Runs `then` once the report has this host in memory, or is known to have nothing of it.
pub(super) fn with_host(
    cx: &mut Context<'_>,
    name: Name,
    then: impl FnOnce(&mut Context<'_>) -> Step + Send + 'static,
) -> Step {
    if cx.state.roster.fleet.listed(&name).is_some() || cx.state.report.is_awake(&name) {
        return then(cx);
    }
    cx.call("waking a host", |cx| wake(cx, name, None), |cx, _: Result<()>| then(cx))
}

fn wake(cx: &mut Context<'_>, name: Name, may_have_pass: Option<NodeId>) -> Step {
    let (roster, wanted) = (cx.state.roster(), name.clone());
    let find = move |work: &mut super::Work<'_>| match roster.fleet.host(&wanted) {
        Some(host) => Ok(Some(host.pass.clone())),
        None => work.host.retired_hosts()?.pass_of(&wanted, &roster.fleet),
    };
    cx.job(find, move |cx, pass| match (pass, may_have_pass) {
        (Some(pass), _) => read_file(cx, pass, false),
        (None, Some(node)) if !cx.state.roster.fleet.roster().delegates.is_empty() => ask_for_pass(cx, name, &node),
        (None, _) => Next::end(),
    })
}

fn ask_for_pass(cx: &mut Context<'_>, name: Name, node: &NodeId) -> Step {
    let (peer, wait) = cx.state.way_to(node)?;
    cx.ask(peer, Request::Pass { name: name.clone() }, wait, move |cx, pass: Result<Option<Signed<Pass>>, _>| {
        let is_its_own = |pass: &Signed<Pass>| cx.state.roster.fleet.verify_pass(pass).is_ok_and(|it| it.name == name);
        match pass?.filter(is_its_own) {
            Some(pass) => read_file(cx, pass, true),
            None => Next::end(),
        }
    })
}

fn read_file(cx: &mut Context<'_>, pass: Signed<Pass>, is_new: bool) -> Step {
    if !pass.unchecked().is_ephemeral() {
        return Next::end();
    }
    let read = move |work: &mut super::Work<'_>| {
        let files = work.host.retired_hosts()?;
        is_new.then(|| files.keep_pass(&pass)).transpose()?;
        Ok((Retired::read(&pass.unchecked().name, files)?, pass))
    };
    cx.job(read, |cx, (file, pass)| {
        cx.state.wake(pass, file);
        Next::end()
    })
}

fn retire(cx: &mut Context<'_>, files: Vec<(Name, Vec<u8>)>) -> Step {
    let names = Vec::from_iter(files.iter().map(|(name, _)| name.clone()));
    let roster = cx.state.roster();
    let put_away = move |work: &mut super::Work<'_>| {
        files.iter().try_for_each(|(name, file)| {
            let generations = roster.fleet.node(name).into_iter().flat_map(|host| &host.generations);
            generations.for_each(|keys| work.host.cache_for(name).forget(&keys.block_key));
            work.host.retired_hosts()?.write(name, file)
        })
    };
    cx.try_job(put_away, move |cx, written| {
        names.iter().for_each(|name| cx.state.report.handle_retirement(name, written.is_ok()));
        cx.state.follow_hosts();
        written.and(Next::end())
    })
}
