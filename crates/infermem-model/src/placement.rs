//! Where each tensor lies in a block, and which buffers hold the blocks.
//!
//! Each [group](crate::grouping) lays its tensors end to end from the start of a block. The block is
//! then cut into buffers wherever no tensor of any group crosses. So a model with one kind of layer
//! gets a contiguous buffer for each tensor, and any other gets as many as it can have.

use crate::{
    DType, KvLayout, LayoutError,
    array::VECTOR_BYTES,
    grouping::{Grouping, aligned_bytes},
    kv::Group,
};

/// Where a [`KvLayout`]'s tensors lie: all that an engine needs to run a manager over its own memory.
///
/// A block's bytes are its share of each buffer in turn. The layer groups use the same bytes, since
/// a block serves one group at a time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    groups: Vec<Group>,
    buffer_block_bytes: Vec<usize>,
    layers: Vec<Vec<TensorPlace>>,
}

/// One block of one of a layer's tensors.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorPlace {
    /// The name of its [`Array`](crate::Array), or `k` or `v`.
    pub name: String,
    /// The element type.
    pub dtype: DType,
    /// The dimensions after the block id. The elements are contiguous, in C order.
    pub shape: Vec<usize>,
    /// The layer group whose block table it follows.
    pub group: usize,
    /// Where it starts among all of a block's bytes.
    pub offset_bytes: usize,
}

impl TensorPlace {
    /// The bytes that it takes in a block.
    pub fn len_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size_in_bytes()
    }
}

impl Placement {
    /// The layer groups, for the manager.
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// The bytes that one block takes in each buffer.
    pub fn buffer_block_bytes(&self) -> &[usize] {
        &self.buffer_block_bytes
    }

    /// The bytes that one block takes in all.
    pub fn bytes_per_block(&self) -> usize {
        self.buffer_block_bytes.iter().sum()
    }

    /// How many layers the model has, with or without a cache.
    pub fn num_layers(&self) -> usize {
        self.layers.len()
    }

    /// A layer's tensors: any that it shares, then its own, span by span. There are none if the layer
    /// keeps nothing or does not exist.
    pub fn tensors(&self, layer: usize) -> &[TensorPlace] {
        self.layers.get(layer).map_or(&[], Vec::as_slice)
    }
}

impl KvLayout {
    /// Sorts the layers into groups, and gives each tensor its place.
    pub fn placement(&self) -> Result<Placement, LayoutError> {
        self.validate()?;
        let specs = self.specs();
        let parts = Grouping::new(self, &specs, self.block_size());
        let (capacity, mut groups, mut places) = (parts.capacity(), Vec::new(), Vec::new());
        for class in &parts.classes {
            for members in class.groups(capacity) {
                for member in members.clone() {
                    let part = &class.parts[member];
                    let mut offset_bytes = class.offsets[member] - class.offsets[members.start];
                    for piece in &part.pieces {
                        let (name, shape) = (piece.name.to_owned(), piece.shape.clone());
                        let (dtype, group) = (piece.dtype, groups.len());
                        let place = TensorPlace { name, dtype, shape, group, offset_bytes };
                        places.push(((part.layer, part.index), place));
                        offset_bytes += match parts.page_bytes {
                            Some(_) => piece.len_bytes(),
                            None => aligned_bytes(piece),
                        };
                    }
                }
                groups.push(class.span.group(self.checkpoint_tokens()));
            }
        }
        places.sort_by_key(|&(part, _)| part);
        let buffer_block_bytes = match parts.page_bytes {
            Some(page_bytes) => vec![page_bytes; capacity / page_bytes],
            None => cut(places.iter_mut().map(|(_, place)| place).collect()),
        };

        let mut layers = vec![Vec::new(); specs.len()];
        for ((layer, _), place) in places {
            layers[layer].push(place);
        }
        for (layer, spec) in specs.iter().enumerate() {
            if let Some(source) = spec.source() {
                layers[layer] = [&layers[source][..], &layers[layer]].concat();
            }
        }
        Ok(Placement { groups, buffer_block_bytes, layers })
    }
}

/// Cuts a block into buffers wherever no tensor crosses, and gives their sizes. The padding after a
/// buffer that every tensor in it fills is dropped, and the later tensors move up.
fn cut(mut places: Vec<&mut TensorPlace>) -> Vec<usize> {
    places.sort_by_key(|place| place.offset_bytes);
    let (mut buffers, mut total_bytes, mut rest) = (Vec::new(), 0, &mut places[..]);
    while let Some(start) = rest.first().map(|place| place.offset_bytes) {
        let (mut end, mut count) = (start + 1, 0);
        while let Some(place) = rest.get(count).filter(|place| place.offset_bytes < end) {
            (end, count) = (end.max(place.offset_bytes + place.len_bytes()), count + 1);
        }
        let (inside, after) = rest.split_at_mut(count);
        let is_filled = inside.iter().all(|place| place.len_bytes() == end - start);
        let len_bytes = (end - start).next_multiple_of(if is_filled { 1 } else { VECTOR_BYTES });
        for place in inside {
            place.offset_bytes = place.offset_bytes - start + total_bytes;
        }
        buffers.push(len_bytes);
        (total_bytes, rest) = (total_bytes + len_bytes, after);
    }
    buffers
}
