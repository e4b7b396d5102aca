//! Joins tensors, whose scales may not fit together.

use burn::backend::TensorMetadata;
use burn_quant_kernels::format::SchemeLayout;

use super::pieces::{Scaling, all_equal, is_large, layout_of, read_bits};
use super::source::Source;
use super::{PackedBackend, PackedTensor};

impl<B: PackedBackend> PackedTensor<B> {
    /// The result takes the first tensor's scheme.
    pub(crate) fn cat(tensors: &[Self], dim: usize) -> Self {
        let first = tensors.first().expect("cat needs a tensor");
        let (mut dims, spec) = (first.layout().dims(), first.layout().spec());
        let mut sources = Vec::from_iter(tensors.iter().map(Source::of));
        dims[dim] = 0;
        for source in &mut sources {
            let mut own = source.dims();
            source.at[dim] = dims[dim];
            dims[dim] += own[dim];
            own[dim] = dims[dim];
            assert_eq!(own, dims, "q_cat: {:?} does not fit along axis {dim}", source.dims());
        }
        let layout = layout_of(&first.scheme(), &dims);
        let globals = || Vec::from_iter(tensors.iter().map(Self::global));
        // Under the largest global scale, every block's scale fits its type.
        let kept = || Scaling::Kept(B::float_max(B::float_cat(globals(), 0)));

        if first.has_one_scale() && is_large(&dims) {
            sources.retain(|source| source.picks[dim].len > 0);
            return Self::cat_under_one_scale(sources, dim, layout);
        }
        if tensors.iter().any(|tensor| tensor.layout().spec() != spec) {
            sources.iter_mut().for_each(|source| source.keeps_scales = false);
            return Self::arrange(&sources, dim, layout, || Scaling::Tight);
        }
        if spec.two_level {
            let bits = is_large(&dims).then(|| read_bits::<B>(&globals())).flatten();
            for (index, source) in sources.iter_mut().enumerate() {
                let is_largest = |bits: &Vec<u32>| bits.iter().max() == Some(&bits[index]);
                source.keeps_scales = bits.as_ref().is_some_and(is_largest);
            }
        }
        Self::arrange(&sources, dim, layout, kept)
    }

    fn has_one_scale(&self) -> bool {
        self.scheme().block_size().is_none()
    }

    /// Sources that differ in their scales get the smallest that clips none of them.
    fn cat_under_one_scale(mut sources: Vec<Source<B>>, dim: usize, layout: SchemeLayout) -> Self {
        let spec = layout.spec();
        let is_alike = |tensor: &Self| tensor.has_one_scale() && tensor.layout().spec() == spec;
        let mut scales = Vec::from_iter(sources.iter().map(|source| source.tensor.shared_scale()));
        let alike = sources.iter().all(|source| is_alike(&source.tensor));
        if alike && read_bits::<B>(&scales).is_some_and(|bits| all_equal(&bits)) {
            return Source::join(sources, layout);
        }
        let extremes =
            B::float_cat(sources.iter().flat_map(|source| source.tensor.extremes()).collect(), 0);
        let few = layout_of(&layout.reshaped_scheme(1), &extremes.shape());
        let scale = Scaling::<B>::Tight.pack(few, |_| extremes.clone()).shared_scale();
        scales.push(scale.clone());
        let bits = read_bits::<B>(&scales);
        for (index, source) in sources.iter_mut().enumerate() {
            let has_it = |bits: &Vec<u32>| bits.last() == Some(&bits[index]);
            source.keeps_scales = is_alike(&source.tensor) && bits.as_ref().is_some_and(has_it);
        }
        Self::arrange(&sources, dim, layout, || Scaling::Under(scale))
    }
}
