// Makes a CPU build of torch accept tensors that are labelled as CUDA's, and relabels them. Their memory is the host's.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <new>

namespace {
using namespace c10;
DeviceIndex gpus = 0;

struct Devices : impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return gpus; }
  Device getDevice() const override { return Device(kCUDA, 0); }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  // Autograd orders streams by events. Here everything has happened by the time that it is asked for.
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};

struct Labelled : TensorImpl {
  using TensorImpl::device_opt_;
};

Device labelled(int index) { return index < 0 ? Device(kCPU) : Device(kCUDA, index); }
}  // namespace

extern "C" void install(int count) {
  static Devices devices;
  gpus = count;
  impl::DeviceGuardImplRegistrar(kCUDA, &devices);
  // torch looked its hooks up as it was imported, so that object is rebuilt in place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
}

extern "C" void relabel_storage(StorageImpl* storage, int index) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(labelled(index));
}

extern "C" void relabel_tensor(TensorImpl* tensor, int index) {
  relabel_storage(tensor->storage().unsafeGetStorageImpl(), index);
  tensor->_change_backend_component_keys(labelled(index));
  tensor->*(&Labelled::device_opt_) = labelled(index);
}
