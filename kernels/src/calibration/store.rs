//! Where a matrix waits: in memory, in a temporary file, or in the file that it was saved in.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{cast_slice, cast_slice_mut};

use crate::{Error, Result};

pub enum Store {
    Memory(Vec<f32>),
    Spilled { file: Arc<Scratch>, offset: u64, len: usize },
    Saved(Box<dyn Fn() -> Result<Vec<f32>> + Send + Sync>),
}

/// A file with no name, which goes when it is dropped or the process ends.
pub struct Scratch {
    folder: PathBuf,
    file: Mutex<File>,
}

impl Scratch {
    fn at(&self, offset: u64, access: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let done = file.seek(SeekFrom::Start(offset)).and_then(|_| access(&mut file));
        done.map_err(|error| Error::io(&self.folder, error))
    }
}

impl Store {
    pub fn read(&self) -> Result<Cow<'_, [f32]>> {
        Ok(match self {
            Self::Memory(values) => values.into(),
            Self::Spilled { file, offset, len } => {
                let mut values = vec![0.0; *len];
                file.at(*offset, |file| file.read_exact(cast_slice_mut(&mut values)))?;
                values.into()
            }
            Self::Saved(read) => read()?.into(),
        })
    }
}

/// Hands out memory while there is some, and then parts of one file.
pub struct Room {
    bytes_left: usize,
    folder: Option<PathBuf>,
    file: Option<Arc<Scratch>>,
    file_len: u64,
    /// Kept, since fresh pages cost more than reading the file into them.
    buffer: Vec<f32>,
}

impl Room {
    pub fn new(bytes: usize, folder: Option<PathBuf>) -> Self {
        Self { bytes_left: bytes, folder, file: None, file_len: 0, buffer: Vec::new() }
    }

    /// Changes a matrix that came from [`Room::zeros`].
    pub fn update(&mut self, store: &mut Store, change: impl FnOnce(&mut [f32])) -> Result<()> {
        match store {
            Store::Memory(values) => change(values),
            Store::Spilled { file, offset, len } => {
                self.buffer.resize(self.buffer.len().max(*len), 0.0);
                let values = &mut self.buffer[..*len];
                file.at(*offset, |file| file.read_exact(cast_slice_mut(values)))?;
                change(values);
                file.at(*offset, |file| file.write_all(cast_slice(values)))?;
            }
            Store::Saved(_) => unreachable!("saved statistics do not change"),
        }
        Ok(())
    }

    pub fn zeros(&mut self, len: usize) -> Result<Store> {
        if let Some(left) = self.bytes_left.checked_sub(4 * len) {
            self.bytes_left = left;
            return Ok(Store::Memory(vec![0.0; len]));
        }
        let file = match &self.file {
            Some(file) => file.clone(),
            None => {
                let folder = self.folder.clone().unwrap_or_else(std::env::temp_dir);
                let file =
                    tempfile::tempfile_in(&folder).map_err(|error| Error::io(&folder, error))?;
                self.file.insert(Arc::new(Scratch { folder, file: file.into() })).clone()
            }
        };
        let offset = self.file_len;
        self.file_len += 4 * len as u64;
        file.at(offset, |file| file.set_len(self.file_len))?;
        Ok(Store::Spilled { file, offset, len })
    }
}
