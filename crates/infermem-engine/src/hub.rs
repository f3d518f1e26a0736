//! Fetches a model from the Hugging Face hub into the usual cache.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, split_id};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::checkpoint::{INDEX_FILE, weight_files};
use crate::config::Config;

/// The folder that holds the model `owner/name`. A model in the cache needs no network.
pub fn fetch(model: &str) -> Result<PathBuf> {
    fetch_files(model, true).or_else(|_| fetch_files(model, false)).map_err(|error| {
        anyhow!(
            "cannot fetch {model} from the Hugging Face hub: {}\n\
             To use a model that is on disk, pass --model DIR.",
            error.root_cause()
        )
    })
}

fn fetch_files(model: &str, cache_only: bool) -> Result<PathBuf> {
    let (owner, name) = split_id(model);
    let repository = HFClientSync::new()?.model(owner, name);
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
    let get = |file: &str| {
        let bar = ProgressBar::no_length().with_style(style.clone()).with_message(file.to_owned());
        let bar = Bar(bar.with_finish(ProgressFinish::AndClear));
        repository.download_file().filename(file).local_files_only(cache_only).progress(bar).send()
    };

    let mut dir = get("config.json")?;
    dir.pop();
    // Refuse an unsupported model before fetching gigabytes of it.
    Config::load(&dir)?;
    get("tokenizer.json")?;
    for optional in ["generation_config.json", INDEX_FILE] {
        match get(optional) {
            Ok(_) | Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => {}
            Err(error) => return Err(error.into()),
        }
    }
    for file in weight_files(&dir)? {
        get(&file)?;
    }
    Ok(dir)
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed);
            }
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
