// Shows a CPU kernel the device's tensors as CPU tensors on the same memory, and carries what the
// kernel returns or resizes back to the device.
#pragma once

#include <ATen/core/ivalue.h>

#include "rules.h"

namespace simulated {

// The same value, with `change` applied to each tensor in it.
template <class Change>
c10::IValue with_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(with_tensors(item, change));
  return list;
}

class Aliases {
 public:
  explicit Aliases(Device device) : device_(device) {}

  Tensor on_cpu(const Tensor& tensor) {
    if (!tensor.is_cuda()) {
      tensors_.push_back({tensor, tensor});
      return tensor;
    }
    for (const auto& known : tensors_) {
      if (known.given.is_same(tensor)) return known.alias;
    }
    tensors_.push_back({tensor, laid_out_as(tensor, on_cpu(tensor.storage()))});
    return tensors_.back().alias;
  }

  // After the kernel, which may have resized an `out` argument.
  void follow_changes() {
    for (auto& [given, alias] : storages_) {
      if (given.data() == alias.data()) continue;
      given.set_nbytes(alias.nbytes());
      given.set_data_ptr_noswap(take_memory(alias, given.device()));
    }
    for (auto& [given, alias] : tensors_) {
      if (!given.is_cuda()) continue;
      c10::TensorImpl* target = given.unsafeGetTensorImpl();
      const c10::Storage storage = on_gpu(alias.storage());
      if (!storage.is_alias_of(given.storage())) target->set_storage_keep_dtype(storage);
      if (given.sizes() != alias.sizes() || given.strides() != alias.strides()) {
        target->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
      }
    }
  }

  Tensor on_gpu(const Tensor& result) {
    for (const auto& known : tensors_) {
      if (known.alias.is_same(result)) return known.given;
    }
    return laid_out_as(result, on_gpu(result.storage()));
  }

 private:
  template <class T>
  struct Pair {
    T given, alias;
  };

  static c10::Storage storage_of(c10::DataPtr data, size_t bytes, c10::Allocator* allocator) {
    return c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(data), allocator, true);
  }

  static Tensor laid_out_as(const Tensor& like, c10::Storage storage) {
    const auto key = storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
    Tensor made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                           c10::DispatchKeySet(key), like.dtype());
    made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
    made._set_neg(like.is_neg());
    made._set_conj(like.is_conj());
    return made;
  }

  // The device becomes the owner of this storage's memory, which keeps only the address.
  static c10::DataPtr take_memory(const c10::Storage& storage, Device device) {
    c10::DataPtr host = storage.set_data_ptr(c10::DataPtr(storage.mutable_data(), c10::kCPU));
    return Memory::get().adopt(std::move(host), storage.nbytes(), device);
  }

  c10::Storage on_cpu(const c10::Storage& storage) {
    for (const auto& known : storages_) {
      if (known.given.is_alias_of(storage)) return known.alias;
    }
    c10::DataPtr borrowed(const_cast<void*>(storage.data()), c10::kCPU);
    storages_.push_back(
        {storage, storage_of(std::move(borrowed), storage.nbytes(), c10::GetCPUAllocator())});
    return storages_.back().alias;
  }

  c10::Storage on_gpu(const c10::Storage& storage) {
    for (const auto& known : storages_) {
      if (known.alias.is_alias_of(storage)) return known.given;
    }
    storages_.push_back(
        {storage_of(take_memory(storage, device_), storage.nbytes(), device_allocator), storage});
    return storages_.back().given;
  }

  Device device_;
  std::vector<Pair<Tensor>> tensors_;
  std::vector<Pair<c10::Storage>> storages_;
};

}  // namespace simulated
