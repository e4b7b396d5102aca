use bytemuck::{bytes_of, cast_slice};

use super::{ARRAY, BOOL, MAGIC, MAX_RANK, STRING, alignment, check_rows, types};
use crate::checkpoint::file::value::with_number_types;
use crate::checkpoint::file::{Array, Entry, Metadata, Value};

/// The header of a version 3 file, where each tensor starts, and the file's length.
pub fn header(metadata: &Metadata, entries: &[Entry]) -> Result<(Vec<u8>, Vec<u64>, u64), String> {
    let mut out = Out([MAGIC, &3u32.to_le_bytes()].concat());
    out.count(entries.len());
    out.count(metadata.len());
    for (key, value) in metadata {
        out.string(key.as_bytes());
        out.value(value);
    }
    let (alignment, mut offsets, mut end) = (alignment(metadata)?, Vec::new(), 0);
    for entry @ Entry { name, shape, stored, .. } in entries {
        let id = types().find(|known| known.1 == *stored).filter(|_| shape.len() <= MAX_RANK);
        let ((id, _), bytes) = id.zip(entry.bytes()).ok_or_else(|| {
            format!("GGUF cannot hold tensor {name:?}, which is {stored} of shape {shape:?}")
        })?;
        check_rows(entry)?;
        out.string(name.as_bytes());
        out.kind(shape.len() as u32);
        shape.iter().rev().for_each(|&len| out.count(len));
        out.kind(id);
        out.0.extend(u64::to_le_bytes(end));
        offsets.push(end);
        end = (end + bytes as u64).next_multiple_of(alignment);
    }
    let start = (out.0.len() as u64).next_multiple_of(alignment);
    Ok((out.0, offsets.iter().map(|offset| start + offset).collect(), start + end))
}

struct Out(Vec<u8>);

impl Out {
    fn kind(&mut self, kind: u32) {
        self.0.extend(kind.to_le_bytes());
    }

    fn count(&mut self, count: usize) {
        self.0.extend((count as u64).to_le_bytes());
    }

    fn string(&mut self, bytes: &[u8]) {
        self.count(bytes.len());
        self.0.extend(bytes);
    }

    fn start(&mut self, kind: u32) -> &mut Self {
        self.kind(kind);
        self
    }

    fn start_array(&mut self, kind: u32, len: usize) -> &mut Self {
        self.start(kind).count(len);
        self
    }

    fn strings(&mut self, strings: &[impl AsRef<[u8]>]) {
        self.start_array(STRING, strings.len());
        strings.iter().for_each(|string| self.string(string.as_ref()));
    }
}

macro_rules! values {
    ($($name:ident($type:ty) = $id:literal),*) => {
        impl Out {
            fn value(&mut self, value: &Value) {
                match value {
                    $(Value::$name(number) => self.start($id).0.extend(bytes_of(number)),)*
                    Value::Bool(truth) => self.start(BOOL).0.push(u8::from(*truth)),
                    Value::String(text) => self.start(STRING).string(text.as_bytes()),
                    Value::Bytes(bytes) => self.start(STRING).string(bytes),
                    Value::Array(array) => self.start(ARRAY).array(array),
                }
            }

            fn array(&mut self, array: &Array) {
                match array {
                    $(Array::$name(all) => {
                        self.start_array($id, all.len()).0.extend(cast_slice::<_, u8>(all))
                    })*
                    Array::Bool(all) => {
                        self.start_array(BOOL, all.len()).0.extend(cast_slice::<_, u8>(all))
                    }
                    Array::String(all) => self.strings(all),
                    Array::Bytes(all) => self.strings(all),
                    Array::Array(all) => {
                        self.start_array(ARRAY, all.len());
                        all.iter().for_each(|array| self.array(array));
                    }
                }
            }
        }
    };
}
with_number_types!(values);
