//! The report as one HTML page, which loads nothing and runs no script.

use std::fmt::{self, Write};

use anyhow::Result;

use super::{
    Findings, bars,
    chart::{self, Width},
    runner::POLICIES,
    summary::Summary,
    sweep::{ENOUGH_PERCENT, TARGETS},
    words::{Count, added, gib, grouped, host_memory, name, per_gpu, percent},
};
use crate::{
    markup::Text,
    replay::{Outcome, Policy, Report},
};

const STYLE: &str = include_str!("style.css");
const VERSION: &str = env!("CARGO_PKG_VERSION");
const WIDTHS: [(&str, Width); 2] = [("wide", Width::Wide), ("narrow", Width::Narrow)];

pub fn render(findings: &Findings<'_>) -> Result<String> {
    let (summary, trace) = (Summary(findings), Text(&findings.name));
    let mut page = format!(
        r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8"/>
<meta name="viewport" content="width=device-width, initial-scale=1"/>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'"/>
<title>Cache capacity for {trace}</title>
<style>
{STYLE}</style>
</head>
<body>
<main>
<p class="subject">Cache capacity for <bdi>{trace}</bdi></p>
<h1>{}</h1>
<p class="lead">{}</p>
"#,
        summary.headline().replace(" GiB", "\u{a0}GiB"),
        summary.reasons().join(" ").replace(" GiB", "\u{a0}GiB"),
    );
    for warning in &findings.assumptions.trace.warnings {
        writeln!(page, r#"<p class="warning"><b>Warning.</b> {}</p>"#, Text(warning))?;
    }
    if findings.sweep.ceiling.hit_tokens > 0 {
        targets(&mut page, findings)?;
    }

    host_tier(&mut page, findings)?;

    writeln!(page, "<h2>Hit rate against capacity</h2>\n<p>One pool, with no host memory.</p>")?;
    for (class, width) in WIDTHS {
        let label = "The hit rate of each policy against capacity, as in the tables below";
        figure(&mut page, class, label, &chart::hit_rates(findings, width)?)?;
    }

    page.push_str(
        r#"<h2>Why misses happened</h2>
<ul class="key">
<li class="hit"><b>Hit.</b> Served from the cache.</li>
"#,
    );
    if findings.sweep.runs.iter().any(|run| run.miss_tokens.outside_window > 0) {
        page.push_str(
            r#"<li class="window"><b>No window.</b> Still cached, but the window's blocks or the
recurrent checkpoint to go on from were missing.</li>
"#,
        );
    }
    page.push_str(
        r#"<li class="evicted"><b>Evicted.</b> Cached once, then dropped. More capacity helps.</li>
<li class="forgotten"><b>Evicted long ago.</b> The same, but no longer remembered, so the tables
count it as cold.</li>
<li class="unaligned"><b>Unaligned.</b> The last block of a repeated prompt. Smaller blocks help.</li>
<li class="cold"><b>Cold.</b> Never seen before. No cache helps.</li>
</ul>
<div class="pair">
"#,
    );
    for policy in POLICIES {
        writeln!(page, "<section>\n<h3>{}</h3>", name(policy))?;
        let label = "Hits and misses by cause against capacity, as in the tables below";
        figure(&mut page, "", label, &chart::misses(findings, policy)?)?;
        writeln!(page, "</section>")?;
    }
    writeln!(page, "</div>")?;
    for policy in POLICIES {
        writeln!(page, r#"<h3 class="caption">{} at each capacity</h3>"#, name(policy))?;
        table(&mut page, findings, policy)?;
    }
    method(&mut page, findings)?;
    writeln!(page, "</main>\n</body>\n</html>")?;
    Ok(page)
}

fn figure(page: &mut String, class: &str, label: &str, svg: &str) -> fmt::Result {
    writeln!(page, r#"<figure class="{class}" role="img" aria-label="{label}">{svg}</figure>"#)
}

/// What each policy needs for less than enough, for enough and for nearly all.
fn targets(page: &mut String, findings: &Findings<'_>) -> fmt::Result {
    writeln!(page, r#"<div class="cards">"#)?;
    for target in TARGETS {
        let class = if target == ENOUGH_PERCENT { "card enough" } else { "card" };
        writeln!(page, r#"<div class="{class}"><h3>For {target}% of the possible hits</h3><dl>"#)?;
        for policy in POLICIES {
            write!(page, "<dt>{}</dt><dd>", name(policy))?;
            match findings.sweep.smallest_with(target, policy) {
                None => write!(page, "not reached")?,
                Some(&Report { capacity_tokens: tokens, capacity_bytes, .. }) => {
                    match capacity_bytes {
                        None => write!(page, "<b>{}</b> tokens", Count(tokens))?,
                        Some(bytes) => {
                            let (memory, each) = (gib(bytes), per_gpu(findings.setup));
                            write!(page, "<b>{memory}</b>{each}<br/>{} tokens", Count(tokens))?;
                        }
                    }
                }
            }
            writeln!(page, "</dd>")?;
        }
        writeln!(page, "</dl></div>")?;
    }
    writeln!(page, "</div>")
}

/// What each size of host memory adds to the device budget, as a chart and a table.
fn host_tier(page: &mut String, findings: &Findings<'_>) -> Result<()> {
    writeln!(
        page,
        "<h2>What host memory adds</h2>\n<p>{} The faint part of a bar is what the device serves \
         alone.</p>",
        Summary(findings).budget().join(" ")
    )?;
    for (class, width) in WIDTHS {
        let label =
            "The hit rate of each policy with each size of host memory, as in the table below";
        figure(page, class, label, &bars::host_memory_bars(findings, width)?)?;
    }
    let columns = POLICIES.map(|policy| [format!("{} hits", name(policy)), "Points added".into()]);
    start_table(page, ["Host memory"].into_iter().chain(columns.iter().flatten().map(|it| &**it)))?;
    for row in findings.host_tier.rows() {
        write!(page, r#"<tr><th scope="row">{}</th>"#, host_memory(row[0].0))?;
        for (run, points) in row {
            write!(page, "<td>{}</td><td>{}</td>", percent(run.hit_rate), added(run, points))?;
        }
        writeln!(page, "</tr>")?;
    }
    Ok(writeln!(page, "</tbody></table></div>")?)
}

fn start_table<'a>(page: &mut String, headers: impl Iterator<Item = &'a str>) -> fmt::Result {
    write!(page, r#"<div class="scroll"><table><thead><tr>"#)?;
    for header in headers {
        write!(page, r#"<th scope="col">{header}</th>"#)?;
    }
    writeln!(page, "</tr></thead><tbody>")
}

/// A column's header, and its count in a run.
type Column = (&'static str, fn(&Outcome) -> u64);

fn table(page: &mut String, findings: &Findings<'_>, policy: Policy) -> fmt::Result {
    let sweep = &findings.sweep;
    let is_used = |(_, count): &Column| sweep.runs.iter().any(|run| count(run) > 0);
    let mut tokens: Vec<Column> = vec![
        ("Hit", |run| run.hit_tokens),
        ("Evicted", |run| run.miss_tokens.evicted),
        ("Unaligned", |run| run.miss_tokens.unaligned),
        ("Cold", |run| run.miss_tokens.cold),
    ];
    let window: Column = ("No window", |run| run.miss_tokens.outside_window);
    tokens.splice(1..1, Some(window).filter(is_used));
    let mut requests: Vec<Column> = vec![
        ("Rejected", |run| run.rejected),
        ("Waited", |run| run.waits),
        ("Preempted", |run| run.preemptions),
    ];
    requests.retain(is_used);
    let headers = ["Tokens"].into_iter().chain(findings.setup.model.as_ref().map(|_| "Memory"));
    start_table(page, headers.chain(tokens.iter().chain(&requests).map(|column| column.0)))?;

    let enough = sweep.smallest_with(ENOUGH_PERCENT, policy).map(|run| run.capacity_tokens);
    let runs = sweep.runs_of(policy).map(|run| (Some(run.capacity_tokens), run));
    for (capacity, run) in runs.chain([(None, &sweep.ceiling)]) {
        let class =
            if capacity.is_some() && capacity == enough { r#" class="enough""# } else { "" };
        let label = capacity.map_or("Infinite".to_owned(), |tokens| Count(tokens).to_string());
        write!(page, r#"<tr{class}><th scope="row">{label}</th>"#)?;
        let memory = run.capacity_bytes.map(|bytes| capacity.map_or(String::new(), |_| gib(bytes)));
        let share = |(_, count): &Column| format!("{:.2}%", run.percent_of_input(count(run)));
        let cells = memory
            .into_iter()
            .chain(tokens.iter().map(share))
            .chain(requests.iter().map(|(_, count)| grouped(count(run))));
        for cell in cells {
            write!(page, "<td>{cell}</td>")?;
        }
        writeln!(page, "</tr>")?;
    }
    writeln!(page, "</tbody></table></div>")
}

fn method(page: &mut String, findings: &Findings<'_>) -> fmt::Result {
    let Findings { setup, assumptions, sweep, .. } = findings;
    writeln!(page, "<h2>What was measured</h2>\n<ul>")?;
    for sentence in [&assumptions.trace.headline()].into_iter().chain(&assumptions.trace.notes) {
        writeln!(page, "<li>{}</li>", Text(sentence))?;
    }
    writeln!(
        page,
        "<li>It has {} prompt tokens, of which {} are new. Longer traffic may hit more often, and
need more.</li>
<li>Each row is what infermem {VERSION} gives for <code>infermem replay</code> with those sizes and that
policy. Percentages are of prompt tokens.</li>",
        grouped(sweep.ceiling.input_tokens),
        percent(sweep.ceiling.percent_of_input(sweep.ceiling.miss_tokens.cold) / 100.0),
    )?;
    if sweep.runs.iter().chain(&findings.host_tier.runs).any(|run| run.rejected > 0) {
        page.push_str(
            "<li>A request that is larger than the pool is rejected, and its tokens are left out of \
             that row.</li>\n",
        );
    }
    writeln!(page, "</ul>\n<h2>What was assumed</h2>\n<ul>")?;
    if let Some(config) = setup.model.as_ref().and_then(|model| model.config.as_ref()) {
        writeln!(page, "<li>The model is that of <bdi>{}</bdi>.</li>", Text(&config.file_name))?;
    }
    for sentence in &assumptions.sentences {
        writeln!(page, "<li>{}</li>", Text(sentence))?;
    }
    writeln!(page, "</ul>")
}
