// The three interfaces through which torch reaches a back end: guard, generator and hooks.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "timeline.h"

namespace simulated {

inline void keep_for(const void* address, Stream stream) {
  if (const auto block = Memory::get().find(address)) block->kept_for.insert(stream.id());
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return current_gpu(); }
  void setDevice(Device device) const override { current_index = gpu(device.index()).index(); }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }

  Device exchangeDevice(Device device) const override {
    const Device before = current_gpu();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return default_stream(device); }
  Stream getNewStream(Device device, int) const override { return new_stream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return new_stream(device); }

  Stream exchangeStream(Stream stream) const override {
    const Stream before = current_stream(stream.device());
    current_stream_ids[before.device_index()] = stream.id();
    return before;
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Timed*>(*event);
    *event = new Timed{timeline().record(stream), std::chrono::steady_clock::now()};
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Timed*>(event);
  }

  void block(void* event, const Stream& stream) const override {
    if (event != nullptr) timeline().stream_waits(stream, timed(event).event);
  }

  bool queryEvent(void* event) const override {
    if (event != nullptr) timeline().host_sees(timed(event).event.reached, "Event.query");
    return true;
  }

  bool queryStream(const Stream& stream) const override {
    timeline().host_sees(timeline().record(stream).reached, "Stream.query");
    return true;
  }

  void synchronizeEvent(void* event) const override {
    if (event != nullptr) timeline().host_waits(timed(event).event.reached, "Event.synchronize");
  }

  void synchronizeStream(const Stream& stream) const override {
    timeline().host_waits(timeline().record(stream).reached, "Stream.synchronize");
  }

  void synchronizeDevice(DeviceIndex index) const override {
    timeline().host_waits(timeline().all_work_on(gpu(index)), "synchronize");
  }

  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(timed(end).time - timed(start).time).count();
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    keep_for(data.get(), stream);
  }

 private:
  struct Timed {
    Event event;
    std::chrono::steady_clock::time_point time;
  };

  static const Timed& timed(void* event) { return *static_cast<Timed*>(event); }
  static Timeline& timeline() { return Timeline::get(); }
};

// Belongs to a device, and draws its numbers from a generator of the CPU.
class Generator final : public c10::GeneratorImpl {
 public:
  Generator(Device device, at::Generator host)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)), host(std::move(host)) {}

  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }

  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }

  at::Generator host;

 private:
  Generator* clone_impl() const override { return new Generator(device_, host.clone()); }
};

// Python makes these, as torch.cuda.default_generators has to hold the same ones.
inline auto& default_generators = *new std::map<DeviceIndex, at::Generator>;

class Hooks final : public at::CUDAHooksInterface {
 public:
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasCUDA() const override { return isAvailable(); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return device_count(); }
  DeviceIndex deviceCount() const override { return device_count(); }
  DeviceIndex current_device() const override { return current_index; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  void deviceSynchronize(DeviceIndex index) const override { Guard().synchronizeDevice(index); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }

  // Batch normalisation and attention ask for these before they find that there is no cuDNN.
  double batchnormMinEpsilonCuDNN() const override { return 0; }
  long versionCuDNN() const override { return 0; }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators.at(gpu(index).index());
  }

  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(gpu(index), at::detail::createCPUGenerator());
  }
};

}  // namespace simulated
