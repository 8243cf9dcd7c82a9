#include "core/cgroup.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <fstream>
#include <thread>

#include "core/parallel.h"
#include "io/scratch.h"

namespace packdot {
namespace {

class CpuQuota : public ScratchTest {
 protected:
  void put(const std::string& name, std::string_view text) const {
    std::filesystem::create_directories((folder_ / name).parent_path());
    std::ofstream(folder_ / name) << text;
  }
};

TEST_F(CpuQuota, IsTheTightestOnThePathOfVersion2) {
  EXPECT_EQ(cpu_quota(folder_), std::nullopt);
  put("proc/self/mountinfo",
      "21 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
      "30 21 0:26 / /sys/fs/cgroup rw shared:4 master:1 - cgroup2 cgroup2 rw,nsdelegate\n");
  put("proc/self/cgroup", "0::/pods/a:b\n");
  put("sys/fs/cgroup/pods/other/cpu.max", "1000 100000\n");
  put("sys/fs/cgroup/pods/a:b/cpu.max", "max 100000\n");
  EXPECT_EQ(cpu_quota(folder_), std::nullopt);
  put("sys/fs/cgroup/pods/a:b/cpu.max", "400000 100000\n");
  EXPECT_EQ(cpu_quota(folder_), 4);
  put("sys/fs/cgroup/pods/cpu.max", "125000 50000\n");
  EXPECT_EQ(cpu_quota(folder_), 2.5);

  // With a namespace of its own, a container's group is the top one.
  put("proc/self/cgroup", "0::/\n");
  put("sys/fs/cgroup/cpu.max", "50000 100000\n");
  EXPECT_EQ(cpu_quota(folder_), 0.5);
  put("sys/fs/cgroup/cpu.max", "50000 0\n");
  EXPECT_EQ(cpu_quota(folder_), std::nullopt);
}

TEST_F(CpuQuota, FollowsAContainersMountOfVersion1) {
  put("proc/self/mountinfo",
      "31 30 0:27 /docker/1f /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
      "32 30 0:28 /docker/1f /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n");
  put("proc/self/cgroup", "5:cpuset:/elsewhere\n4:cpu,cpuacct:/docker/1f\n0::/\n");
  put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cpu_quota(folder_), std::nullopt);
  put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(cpu_quota(folder_), 3);
  put("proc/self/cgroup", "4:cpu,cpuacct:/docker/2e\n");
  EXPECT_EQ(cpu_quota(folder_), std::nullopt);
}

TEST(CoreCount, FollowsTheAffinityMask) {
  std::thread([] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(core_count(), 1);
  }).join();
}

}  // namespace
}  // namespace packdot
