//! `infermem plan`, run as a user would.

use std::{
    fs,
    io::{self, Read},
};

use flate2::read::GzDecoder;
use rstest::rstest;
use serde_json::{Value, json};

use crate::folder::{Folder, outputs};

/// `a` and `c` can share their bytes, and `b` is live with both.
const TABLE: &str = "id,lower,upper,size\na,0,2,3000\nb,1,3,1024\nc,2,4,3000\n";
/// One buffer has only one plan.
const SINGLE: &str = "id,lower,upper,size\na,0,1,8\n";
const SINGLE_PLAN: &str = "id,lower,upper,size,offset\na,0,1,8,0\n";

fn with(input: impl AsRef<[u8]>) -> Folder {
    Folder::new().with("in.csv", input)
}

fn offsets(folder: &Folder) -> Vec<u64> {
    let offset = |row: &str| row.rsplit(',').next().unwrap().parse().unwrap();
    folder.read("plan.csv").lines().skip(1).map(offset).collect()
}

fn drawing(input: &str) -> String {
    let folder = with(input);
    folder.json("plan in.csv --svg plan.svg");
    folder.read("plan.svg")
}

fn report() -> Value {
    json!({"buffers": 3, "peak_bytes": 4024, "lower_bound_bytes": 4024})
}

#[rstest]
fn buffers_share_bytes_only_when_never_live_together(#[values("fast", "best")] effort: &str) {
    let folder = with(TABLE);
    assert_eq!(folder.json(&format!("plan in.csv --effort {effort} --out plan.csv")), report());
    let offsets = offsets(&folder);
    assert!(offsets == [0, 3000, 0] || offsets == [1024, 0, 1024], "{offsets:?}");
}

#[test]
fn offsets_follow_the_alignment_column() {
    let folder = with("id,lower,upper,size,alignment\na,0,1,9,1KiB\nb,0,1,9,1024\nc,0,1,9,");
    folder.json("plan in.csv --out plan.csv");
    let offsets = offsets(&folder);
    assert!(offsets[0] != offsets[1] && offsets[..2].iter().all(|offset| offset % 1024 == 0));
}

#[rstest]
#[case::crlf(TABLE.replace('\n', "\r\n"))]
#[case::cr(TABLE.replace('\n', "\r"))]
#[case::byte_order_mark(format!("\u{feff}{TABLE}"))]
#[case::utf16(Vec::from_iter(format!("\u{feff}{TABLE}").encode_utf16().flat_map(u16::to_le_bytes)))]
#[case::blank_rows(TABLE.replace('\n', "\n\n  \n,,,\n"))]
#[case::no_final_newline(TABLE.trim_end())]
#[case::semicolons(TABLE.replace(',', ";"))]
#[case::tabs(TABLE.replace(',', "\t"))]
#[case::spaces(TABLE.replace(',', " , "))]
#[case::trailing_separator(TABLE.replace('\n', ",\n"))]
#[case::title(format!("Buffers, by id\n\n{TABLE}"))]
#[case::reordered("Size,note,UPPER,Lower,ID\n3000,,2,0,a\n1024,x,3,1,b\n3000,,4,2,c\n")]
#[case::numbers("id,lower,upper,size\na,0.0,2.0,3k\nb,1,3,1 KiB\nc,2,4,3.0E+03\n")]
fn the_same_table_saved_another_way_gives_the_same_report(#[case] input: impl AsRef<[u8]>) {
    assert_eq!(with(input).json("plan in.csv"), report());
}

#[rstest]
#[case("x,1,2,big", "`size` is \"big\": expected a whole number of bytes")]
#[case("x,1,2,2.000", "`size` is \"2.000\": the point may separate thousands")]
#[case("x,1,2,9000GiB", "`size` is \"9000GiB\": the limit is 4.0 TiB")]
#[case("x,1,1e30,8", "`upper` is \"1e30\": the number is too large")]
#[case("x,-1,2,8", "`lower` is \"-1\"")]
#[case("x,,2,8", "`lower` is empty")]
#[case("x,2,2,8", "`upper` (2) must be above `lower` (2)")]
#[case("x,1,2,4,096", "the header has 4 cells, but this row has 5")]
#[case("x,1,2", "the header has 4 cells, but this row has 3")]
#[case("x,1,2,\"8\ny,1,2,8", "a quote is never closed")]
#[case("Total,,,7024", "this row is the total of the others")]
#[case("x,1,2,\"4,096\"", "`size` is \"4,096\": write it with no separators")]
#[case("Total,3,9,7024", "this row is the total of the others")]
fn a_bad_row_is_named_with_its_cause(
    #[case] row: &str,
    #[case] cause: &str,
    #[values("\n", "\r\n")] line_end: &str,
) {
    let input = format!("Title\n{TABLE}\n{row}\n").replace('\n', line_end);
    let (report, error) = outputs(&mut with(input).command("plan in.csv --json"), 1);
    assert!(report.is_empty());
    assert!(error.starts_with(&format!("error: in.csv, line 7: {cause}")), "{error}");
}

#[rstest]
#[case("", "in.csv is empty")]
#[case("id,lower,upper,size\n", "in.csv has no buffers")]
#[case("Title\nid;lower;end;size\n", "in.csv, line 2: no `upper` column")]
#[case("id,lower,upper,size,Size\na,0,1,2,3\n", "in.csv, line 1: two `size` columns")]
#[case("id,lower,upper,size,alignment\na,0,1,2,0\n", "line 2: `alignment` must be a power of two")]
fn a_bad_table_is_refused(#[case] input: &str, #[case] message: &str) {
    with(input).assert_refused("plan in.csv --json", message);
}

#[test]
fn an_endless_line_is_refused() {
    with(vec![b','; (16 << 20) + 1])
        .assert_refused("plan in.csv --json", "in.csv has a line longer than 16 MiB");
}

#[test]
fn planning_in_place_changes_only_the_offsets() {
    let table = |offset: &[u8]| {
        let before = b"\xef\xbb\xbfTitle\r\n\r\nID;offset;lower;upper;size;note\r\n007;";
        [before, offset, b";0;1.0;3M;\" caf\xe9; \"\"x\"\"\ny\"\r\n"].concat()
    };
    let folder = with(table(b"stale"));
    folder.json("plan in.csv --out in.csv");
    assert_eq!(fs::read(folder.path("in.csv")).unwrap(), table(b"0"));
}

#[rstest]
#[case("--out in.csv --svg missing/plan.svg", "cannot write missing/plan.svg")]
#[case("--svg ./in.csv", "--svg would replace the input")]
#[case("--out missing/", "cannot write missing/")]
#[case("--out new --svg ./new", "the same file")]
#[case("--out - --svg -", "the same file")]
#[cfg_attr(target_os = "linux", case("--out in.csv --svg /dev/full", "cannot write /dev/full"))]
fn a_failed_write_leaves_the_folder_as_it_was(#[case] flags: &str, #[case] message: &str) {
    let folder = with(TABLE);
    folder.assert_refused(&format!("plan in.csv --json {flags}"), message);
    assert_eq!(folder.read("in.csv"), TABLE);
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 1);
}

#[cfg(target_os = "linux")]
#[test]
fn the_drawing_never_replaces_the_file_on_standard_input() {
    let folder = with(TABLE);
    let input = fs::File::open(folder.path("in.csv")).unwrap();
    assert!(!folder.command("plan - --svg in.csv").stdin(input).output().unwrap().status.success());
    assert_eq!(folder.read("in.csv"), TABLE);
}

#[cfg(unix)]
#[test]
fn a_replaced_file_keeps_its_mode_and_symbolic_links() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = with(SINGLE);
    let path = folder.path("in.csv");
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    symlink("in.csv", folder.path("link.csv")).unwrap();
    folder.json("plan in.csv --out link.csv");
    assert_eq!(folder.read("in.csv"), SINGLE_PLAN);
    assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn an_output_named_gz_is_gzipped() {
    let folder = with(SINGLE);
    folder.json("plan in.csv --out plan.csv.gz");
    let mut text = String::new();
    GzDecoder::new(fs::File::open(folder.path("plan.csv.gz")).unwrap())
        .read_to_string(&mut text)
        .unwrap();
    assert_eq!(text, SINGLE_PLAN);
}

#[test]
fn as_a_filter_it_reports_on_standard_error() {
    let folder = with(SINGLE);
    let input = fs::File::open(folder.path("in.csv")).unwrap();
    let (plan, report) = outputs(folder.command("plan - --out -").stdin(input), 0);
    assert_eq!(plan, SINGLE_PLAN);
    assert!(report.contains("8 B  optimal"));
}

/// Buffers that follow one another.
fn chain(len: usize) -> String {
    let rows = (0..len).map(|time| format!("{time},{time},{},8\n", time + 1));
    format!("id,lower,upper,size\n{}", String::from_iter(rows))
}

#[rstest]
fn a_closed_pipe_is_no_error(#[values("", "--out -", "--svg -")] flags: &str) {
    let (folder, (_, writer)) = (with(chain(2000)), io::pipe().unwrap());
    outputs(folder.command(&format!("plan in.csv {flags}")).stdout(writer), 0);
}

#[test]
fn the_drawing_has_a_box_for_each_buffer_and_ids_stay_text() {
    let svg = drawing(&TABLE.replace("\nb,", "\n</text><script>&amp;\u{1b}]]>,"));
    let svg = roxmltree::Document::parse(&svg).unwrap();
    let of_class = |class| svg.descendants().filter(move |n| n.attribute("class") == Some(class));
    let ids = Vec::from_iter(of_class("id").filter_map(|label| label.text()));
    assert_eq!(ids, ["a", "</text><script>&amp;\u{fffd}]]>", "c"]);

    let boxes = Vec::from_iter(of_class("buffer").map(|rect| {
        ["x", "width", "height"].map(|name| rect.attribute(name).unwrap().parse::<f64>().unwrap())
    }));
    let [[a_x, a_width, a_height], [b_x, _, b_height], [c_x, ..]] = boxes[..] else { panic!() };
    assert_eq!([b_x, c_x], [a_x + a_width / 2.0, a_x + a_width]);
    assert!((a_height / b_height - 3000.0 / 1024.0).abs() < 0.001);
}

#[test]
fn the_drawing_of_many_buffers_stays_small() {
    let svg = drawing(&chain(5000));
    assert!(svg.contains("5000 too thin") && svg.len() < 50_000, "{} bytes", svg.len());
}

#[rstest]
#[case::no_bytes("a,0,1,0")]
#[case::all_of_time("a,0,18446744073709551615,4TiB")]
#[case::end_of_time("a,18446744073709551614,18446744073709551615,1")]
fn extremes_can_be_drawn(#[case] row: &str) {
    let svg = drawing(&format!("id,lower,upper,size\n{row}\n"));
    assert!(roxmltree::Document::parse(&svg).is_ok() && !svg.contains("NaN"));
}
