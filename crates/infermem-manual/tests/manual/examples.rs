//! Turns a page's Rust blocks into functions. `docs/contributing.md` has the rules.

use pulldown_cmark::{CodeBlockKind, Event, Tag, TagEnd};

use crate::page::Page;

/// Any other label is an error, so that neither a typo nor `rust,ignore` hides an example.
const OTHER_LANGUAGES: [&str; 6] = ["csv", "json", "python", "sh", "text", "toml"];
/// The line of a comment that stands for the example, if that is not to come last.
const PLACE: &str = "...";
const STRAY_COMMENT: &str = "a comment must be directly above a `rust` block";

/// What the comment above an example says.
struct Setup {
    line: usize,
    runs: bool,
    code: String,
}

/// A function for each example, named after its page and line.
pub fn functions(page: &Page) -> Result<String, String> {
    let (mut events, mut setup, mut functions) = (page.events(), None, String::new());
    while let Some((line, event)) = events.next() {
        let above: Option<Setup> = setup.take();
        match (event, above) {
            (Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(label))), above)
                if &*label == "rust" =>
            {
                let above = above.unwrap_or(Setup { line, runs: true, code: String::new() });
                functions += &function(page, line, &above, &text(&mut events, TagEnd::CodeBlock));
            }
            (_, Some(above)) => return Err(page.problem(above.line, STRAY_COMMENT)),
            (Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(label))), None)
                if OTHER_LANGUAGES.contains(&&*label) => {}
            (Event::Start(Tag::CodeBlock(_)), None) => {
                let cause = format!("label this block rust, {}", OTHER_LANGUAGES.join(", "));
                return Err(page.problem(line, &cause));
            }
            (Event::Start(Tag::HtmlBlock), None) => {
                setup = comment(page, line, &text(&mut events, TagEnd::HtmlBlock))?;
            }
            _ => {}
        }
    }
    setup.map_or(Ok(functions), |last| Err(page.problem(last.line, STRAY_COMMENT)))
}

fn text<'a>(events: impl Iterator<Item = (usize, Event<'a>)>, end: TagEnd) -> String {
    let inside = events.map(|(_, event)| event).take_while(|event| *event != Event::End(end));
    inside
        .filter_map(|event| match event {
            Event::Text(text) | Event::Html(text) => Some(text.into_string()),
            _ => None,
        })
        .collect()
}

/// `None` for HTML that is not a comment.
fn comment(page: &Page, line: usize, html: &str) -> Result<Option<Setup>, String> {
    let Some(inside) = html.trim().strip_prefix("<!--") else { return Ok(None) };
    let parts = inside.strip_suffix("-->").map(str::trim_start);
    match parts.and_then(|parts| parts.split_once(char::is_whitespace)) {
        Some((verb @ ("run" | "compile"), code)) => {
            Ok(Some(Setup { line, runs: verb == "run", code: code.into() }))
        }
        _ => Err(page.problem(line, "write `<!-- run CODE -->` or `<!-- compile CODE -->`")),
    }
}

fn function(page: &Page, line: usize, setup: &Setup, example: &str) -> String {
    let name = page.path.to_string_lossy().to_lowercase();
    let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    let attribute = if setup.runs { "#[test]\n" } else { "" };
    let lines: Vec<_> = setup.code.lines().collect();
    let mut parts = lines.splitn(2, |line| line.trim() == PLACE).map(|part| part.join("\n"));
    let (before, after) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    // The compiler quotes the line at fault, which then says where it is in the page.
    let located = |(code, line)| format!("{code} // {}:{line}\n", page.path.display());
    let example: String = example.lines().zip(line + 1..).map(located).collect();
    format!(
        "{attribute}fn {name}_{line}() -> Result<(), Box<dyn std::error::Error>> {{\n\
         {before}\n{example}{after}\nOk(())\n}}\n\n"
    )
}
