use super::{ARRAY, BOOL, MAGIC, MAX_NESTING, MAX_RANK, STRING, alignment, check_rows, types};
use crate::Result;
use crate::checkpoint::file::handle::Handle;
use crate::checkpoint::file::header::{Header, MAX_TENSORS};
use crate::checkpoint::file::value::with_number_types;
use crate::checkpoint::file::{Array, Entry, Metadata, Stored, Value};

const MAX_KEYS: usize = 1 << 16;
const MAX_NAME: usize = 1 << 16;
const MAX_STRING: usize = 1 << 28;
const MAX_ITEMS: usize = 1 << 25;
const BUFFER: usize = 1 << 16;

struct Reader<'a> {
    file: &'a Handle,
    position: u64,
    /// What has been read ahead, and the place of `position` in it.
    buffer: Vec<u8>,
    used: usize,
}

pub fn read_header(file: &Handle) -> Result<Header> {
    let mut reader = Reader { file, position: MAGIC.len() as u64, buffer: Vec::new(), used: 0 };
    match reader.number::<u32>()? {
        2 | 3 => {}
        version if (1..=3).contains(&version.swap_bytes()) => {
            return Err(file.refuse("it is big-endian GGUF, and only little-endian is read"));
        }
        version => {
            return Err(
                file.refuse(format!("it is GGUF version {version}, and only 2 and 3 are read"))
            );
        }
    }
    let tensors = reader.count("tensors", MAX_TENSORS, 24)?;
    let mut metadata = Metadata::new();
    for _ in 0..reader.count("metadata keys", MAX_KEYS, 13)? {
        let (key, kind) = (reader.name()?, reader.number()?);
        if metadata.contains_key(&key) {
            return Err(file.refuse(format!("it has the key {key:?} twice")));
        }
        metadata.insert(key, reader.value(kind)?);
    }
    let mut tensors = (0..tensors).map(|_| reader.tensor()).collect::<Result<Vec<_>>>()?;
    let alignment = alignment(&metadata).map_err(|problem| file.refuse(problem))?;
    for (entry, offset) in &mut tensors {
        if !offset.is_multiple_of(alignment) {
            return Err(
                file.refuse(format!("tensor {:?} is not aligned to {alignment} bytes", entry.name))
            );
        }
        *offset = offset.saturating_add(reader.position.next_multiple_of(alignment));
    }
    Ok(Header { len: reader.position, metadata, tensors })
}

impl Reader<'_> {
    fn take(&mut self, len: usize) -> Result<&[u8]> {
        if len > self.buffer.len() - self.used {
            (self.buffer, self.used) = (self.file.read_some(self.position, len.max(BUFFER))?, 0);
            if len > self.buffer.len() {
                return Err(self.file.refuse("it is cut short in its header"));
            }
        }
        (self.position, self.used) = (self.position + len as u64, self.used + len);
        Ok(&self.buffer[self.used - len..self.used])
    }

    fn number<T: bytemuck::Pod>(&mut self) -> Result<T> {
        self.take(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    fn numbers<T: bytemuck::Pod>(&mut self) -> Result<Vec<T>> {
        let len = self.count("array items", MAX_ITEMS, size_of::<T>())?;
        self.take(len * size_of::<T>()).map(bytemuck::pod_collect_to_vec)
    }

    /// A number of things that take `least` bytes each, which the rest of the file must hold.
    fn count(&mut self, what: &str, limit: usize, least: usize) -> Result<usize> {
        let count: u64 = self.number()?;
        let left = self.file.len - self.position;
        match count {
            _ if count > left / least as u64 => Err(self.file.refuse(format!(
                "it is cut short or damaged: it claims {count} {what}, and has {left} bytes left"
            ))),
            _ if count > limit as u64 => {
                Err(self.file.refuse(format!("it has {count} {what}, and the limit is {limit}")))
            }
            _ => Ok(count as usize),
        }
    }

    fn string(&mut self, limit: usize) -> Result<Vec<u8>> {
        let len = self.count("bytes in a string", limit, 1)?;
        self.take(len).map(<[u8]>::to_vec)
    }

    fn name(&mut self) -> Result<String> {
        String::from_utf8(self.string(MAX_NAME)?).map_err(|error| {
            self.file.refuse(format!(
                "the name {:?} is not UTF-8",
                String::from_utf8_lossy(error.as_bytes())
            ))
        })
    }

    fn tensor(&mut self) -> Result<(Entry, u64)> {
        let (name, rank) = (self.name()?, self.number::<u32>()? as usize);
        if rank > MAX_RANK {
            return Err(self
                .file
                .refuse(format!("tensor {name:?} has {rank} axes, and the limit is {MAX_RANK}")));
        }
        let lens = (0..rank).map(|_| self.number::<u64>()).collect::<Result<Vec<_>>>()?;
        let shape =
            lens.into_iter().rev().map(|len| len.try_into().unwrap_or(usize::MAX)).collect();
        let (id, offset): (u32, _) = (self.number()?, self.number()?);
        let stored = types()
            .find(|known| known.0 == id)
            .map_or_else(|| Stored::Unknown(format!("GGUF type {id}")), |known| known.1);
        let entry = Entry::new(name, shape, stored);
        entry.check_shape().map_err(|error| self.file.refuse(error))?;
        check_rows(&entry).map_err(|problem| self.file.refuse(problem))?;
        Ok((entry, offset))
    }

    fn strings(&mut self) -> Result<Array> {
        let strings = (0..self.count("strings", MAX_ITEMS, 8)?)
            .map(|_| self.string(MAX_STRING))
            .collect::<Result<Vec<_>>>()?;
        Ok(match strings.iter().all(|bytes| str::from_utf8(bytes).is_ok()) {
            true => Array::String(
                strings.into_iter().filter_map(|bytes| String::from_utf8(bytes).ok()).collect(),
            ),
            false => Array::Bytes(strings),
        })
    }

    fn unknown(&self, kind: u32) -> crate::Error {
        self.file.refuse(format!("its metadata has the unknown value type {kind}"))
    }
}

macro_rules! values {
    ($($name:ident($type:ty) = $id:literal),*) => {
        impl Reader<'_> {
            fn value(&mut self, kind: u32) -> Result<Value> {
                Ok(match kind {
                    $($id => Value::$name(self.number()?),)*
                    BOOL => Value::Bool(self.number::<u8>()? != 0),
                    STRING => String::from_utf8(self.string(MAX_STRING)?)
                        .map_or_else(|error| Value::Bytes(error.into_bytes()), Value::String),
                    ARRAY => Value::Array(self.array(1)?),
                    _ => return Err(self.unknown(kind)),
                })
            }

            fn array(&mut self, depth: usize) -> Result<Array> {
                Ok(match self.number()? {
                    $($id => Array::$name(self.numbers()?),)*
                    BOOL => {
                        Array::Bool(self.numbers::<u8>()?.iter().map(|&byte| byte != 0).collect())
                    }
                    STRING => self.strings()?,
                    ARRAY if depth == MAX_NESTING => {
                        let problem = format!("its arrays nest deeper than {MAX_NESTING}");
                        return Err(self.file.refuse(problem));
                    }
                    ARRAY => {
                        let count = self.count("arrays", MAX_ITEMS, 12)?;
                        let arrays = (0..count).map(|_| self.array(depth + 1));
                        Array::Array(arrays.collect::<Result<_>>()?)
                    }
                    kind => return Err(self.unknown(kind)),
                })
            }
        }
    };
}
with_number_types!(values);
