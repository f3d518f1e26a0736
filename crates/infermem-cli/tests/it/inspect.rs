//! `infermem inspect`, run as a user would.

use std::{
    fs::{self, File},
    io,
};

use infermem::wire::{Bytes, Encoder, Ext, Tensor};
use serde::Serialize;
use serde_json::json;

use crate::folder::{Folder, outputs};

const SHA256_OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

/// `value` as frame 0, then `more`.
fn saved(value: &impl Serialize, more: &[&[u8]]) -> Folder {
    let message = Encoder::new().encode(value).unwrap();
    let frames = message.iter().map(|frame| &frame[..]).chain(more.iter().copied());
    frames
        .zip(0..)
        .fold(Folder::new(), |folder, (frame, n)| folder.with(&format!("{n}.bin"), frame))
}

fn ext(code: i8, data: &'static [u8]) -> Ext {
    Ext { code, data: Bytes::from_static(data) }
}

#[test]
fn the_text_is_an_outline_that_only_measures_a_pickle() {
    #[derive(Serialize)]
    struct Step {
        id: &'static str,
        tokens: Vec<u32>,
        outputs: (Tensor, Option<f64>, Ext),
    }
    let abc = Tensor::from_vec(b"abc".to_vec(), &[1, 3]).unwrap();
    let step =
        Step { id: "req-7", tokens: vec![5; 34], outputs: (abc, None, ext(1, b"\x80\x05N.")) };
    let expected = format!(
        r#"1 frame, 86 B, 1 tensor
value:
  "id": "req-7"
  "tokens": [{}… 2 more]
  "outputs":
    [0] tensor uint8 [1, 3], 3 B inline, sha256 ba7816bf8f01cfea
    [1] nil
    [2] pickle(4 B)
"#,
        "5, ".repeat(32)
    );
    assert_eq!(outputs(&mut saved(&step, &[]).command("inspect ."), 0), (expected, String::new()));
}

#[test]
fn a_triple_counts_if_its_dtype_is_known_and_its_length_is_right() {
    let tensors = (("uint8", [3], 1), ("|S3", [0u8; 0], 1), ("int8", [3], ext(3, b"abc")));
    let others = (
        (("float7", [3], 1), ("uint8", [4], 1), ("uint8", [-3], 1), ("uint8", [3], 0)),
        (("uint8", [3], -1), ("uint8", [3], true), ("uint8", [3], 2), ("uint8", [3], 1, 1)),
        (("uint8", [4], ext(3, b"abc")), ("uint8", [3], ext(1, b"abc"))),
    );
    // The second names the same frame as the first, so a `Value` would leave it an array.
    let expected = json!([
        {"dtype": "uint8", "shape": [3], "frame": 1, "sha256": SHA256_OF_ABC},
        {"dtype": "|S3", "shape": [], "frame": 1, "sha256": SHA256_OF_ABC},
        {"dtype": "int8", "shape": [3], "frame": null, "sha256": SHA256_OF_ABC},
    ]);
    assert_eq!(saved(&(others, tensors), &[b"abc"]).json("inspect .")["tensors"], expected);
}

#[test]
fn frames_are_ordered_by_number_and_other_files_are_ignored() {
    let triples = Vec::from_iter((1..=11).map(|index| ("uint8", [index - 1], index)));
    let saved = saved(&triples, &Vec::from_iter((0..11).map(|len| &[0; 11][..len])));
    fs::rename(saved.path("2.bin"), saved.path("002.BIN")).unwrap();
    for name in ["notes.bin", "12.bin.bak", "._0.bin", "+12.bin", ".bin"] {
        fs::write(saved.path(name), "").unwrap();
    }
    let report = saved.json("inspect .");
    let frames = report["tensors"].as_array().unwrap().iter().map(|tensor| &tensor["frame"]);
    assert_eq!(Vec::from_iter(frames), Vec::from_iter(1..=11));
}

#[test]
fn what_json_cannot_say_is_tagged() {
    let maps = (json!({"a": 1}), json!({"$bin": 1}), std::collections::BTreeMap::from([(1, 2)]));
    let value = (u64::MAX, f64::NEG_INFINITY, Bytes::from_static(b"\x01\xfe"), ext(2, b"."), maps);
    let expected = json!([
        u64::MAX, {"$float": "-inf"}, {"$bin": "01fe"}, {"$ext": {"code": 2, "hex": "2e"}},
        [{"a": 1}, {"$map": [["$bin", 1]]}, {"$map": [[1, 2]]}],
    ]);
    assert_eq!(saved(&value, &[]).json("inspect .")["value"], expected);
}

#[test]
fn strings_cannot_drive_the_terminal() {
    let hostile = "\x1b[2J\x07\r\n\x7f\u{9b}31m\u{202e}\u{2028}🦀";
    let value = json!({hostile: [hostile, [hostile, [1], 1]]});
    let saved = saved(&value, &[]);
    for (args, num_lines) in [("inspect .", 8), ("inspect . --json", 1)] {
        let (stdout, stderr) = outputs(&mut saved.command(args), 0);
        assert!(stdout.chars().all(|c| matches!(c, ' '..='~' | '\n' | '🦀')), "{stdout:?}");
        assert_eq!((stdout.lines().count(), &*stderr), (num_lines, ""));
    }
    assert_eq!(saved.json("inspect .")["value"], value);
}

#[test]
fn a_folder_that_holds_no_whole_message_is_refused() {
    let saved = saved(&[1, 2], &[b"", b"", b""]);
    saved.assert_refused("inspect absent", "cannot read absent: ");
    saved.assert_refused("inspect 0.bin", "0.bin is a file; give the folder");
    fs::rename(saved.path("2.bin"), saved.path("01.bin")).unwrap();
    saved.assert_refused("inspect .", "are both frame 1");
    fs::remove_file(saved.path("01.bin")).unwrap();
    saved.assert_refused("inspect .", ". has 3.bin but no 2.bin");
    fs::create_dir(saved.path("2.bin")).unwrap();
    saved.assert_refused("inspect .", "2.bin is not a regular file");
    fs::remove_file(saved.path("0.bin")).unwrap();
    saved.assert_refused("inspect . --json", ". has no 0.bin");
}

#[test]
fn a_bad_first_frame_is_refused_with_its_cause() {
    let saved = Folder::new();
    for (header, cause) in [
        (&b""[..], "at byte 0: truncated"),
        (b"\x92\x01\xcd\x07", "at byte 2: truncated"),
        (b"\x01\r\n", "at byte 1: 2 bytes follow the value"),
        (&[0x91; 100_000], "the depth of nesting is limited to 128"),
    ] {
        fs::write(saved.path("0.bin"), header).unwrap();
        saved.assert_refused("inspect .", cause);
    }
    File::create(saved.path("0.bin")).unwrap().set_len((128 << 20) + 1).unwrap();
    saved.assert_refused("inspect .", "frame 0 is over 128.0 MiB");
}

#[test]
fn too_many_values_are_refused_before_any_is_kept() {
    // Two lists of 2²³ nils would take 768 MiB.
    let nils = [&b"\xdd\0\x80\0\0"[..], &vec![0xc0; 1 << 23]].concat();
    let saved = Folder::new().with("0.bin", [&b"\x81"[..], &nils, &nils].concat());
    let (_, error) = outputs(&mut saved.limited("-d 100000", "inspect ."), 1);
    assert!(error.contains("it has 16777219 values, and the limit is 16777216"), "{error}");
}

#[test]
fn a_last_frame_that_is_lost_or_a_frame_of_the_wrong_length_gets_a_warning() {
    let triples = [("uint8", [4], 1), ("uint8", [4], 3), ("uint8", [4], 4)];
    let saved = saved(&triples, &[b"abc", b""]);
    let expected = "warning: 1.bin has 3 bytes, which does not fit the uint8 [4] that names it\n\
        warning: no tensor names 2.bin\n\
        warning: 3.bin, which a uint8 [4] names, is missing, and so are 1 more\n";
    assert_eq!(outputs(&mut saved.command("inspect . --json"), 0).1, expected);
}

#[test]
fn a_closed_pipe_is_no_error() {
    let saved = saved(&"text", &[]);
    for args in ["inspect .", "inspect . --json"] {
        let (_, writer) = io::pipe().unwrap();
        let output = saved.command(args).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), &*output.stderr), (Some(0), &b""[..]));
    }
}

#[test]
fn an_outline_far_longer_than_the_message_is_not_held_in_memory() {
    // 256 KiB of empty lists, 120 deep, make 64 MB of text.
    let header = [&[0x91; 120][..], b"\xdd\0\x04\0\0", &[0x90; 1 << 18]].concat();
    let saved = Folder::new().with("0.bin", header);
    outputs(&mut saved.limited("-d 40000", "inspect . > /dev/null"), 0);
}
