//! Follows a page's relative links.

use std::path::Path;

use pulldown_cmark::{Event, Tag, TagEnd};

use crate::page::{Page, root};

/// Where its links and images point, with their lines.
pub fn targets(page: &Page) -> impl Iterator<Item = (usize, String)> {
    page.events().filter_map(|(line, event)| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
            Some((line, dest_url.into_string()))
        }
        _ => None,
    })
}

/// A message for each that leads to no file or heading.
pub fn broken(page: &Page) -> Vec<String> {
    targets(page)
        .filter(|(_, target)| !target.contains("://") && !resolves(page, target))
        .map(|(line, target)| page.problem(line, &format!("{target} does not exist")))
        .collect()
}

fn resolves(page: &Page, target: &str) -> bool {
    let path = |file| page.path.parent().unwrap_or(Path::new("")).join(file);
    let has = |page: &Page, anchor| anchors(page).iter().any(|found| found == anchor);
    match target.split_once('#') {
        None => root().join(path(target)).exists(),
        Some(("", anchor)) => has(page, anchor),
        Some((file, anchor)) => Page::read(&path(file)).is_ok_and(|other| has(&other, anchor)),
    }
}

/// As GitHub makes them from headings. The numbers that it gives to repeats are too frail to link to.
fn anchors(page: &Page) -> Vec<String> {
    let (mut anchors, mut words) = (Vec::new(), String::new());
    for (_, event) in page.events() {
        match event {
            Event::Start(Tag::Heading { .. }) => words.clear(),
            Event::Text(text) | Event::Code(text) => words += &text,
            Event::End(TagEnd::Heading(_)) => {
                words.retain(|letter| letter.is_alphanumeric() || " -_".contains(letter));
                anchors.push(words.to_lowercase().replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}
