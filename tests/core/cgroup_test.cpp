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

using UnusedMemory = CpuQuota;

TEST_F(UnusedMemory, IsTheLeastThatTheSystemAndAnyGroupLeave) {
  EXPECT_EQ(unused_memory(folder_), std::nullopt);
  put("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:   500 kB\nSwapFree: 20 kB\n");
  EXPECT_EQ(unused_memory(folder_), 520 * 1024);

  put("proc/self/mountinfo", "30 21 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n");
  put("proc/self/cgroup", "0::/pod/a\n");
  put("sys/fs/cgroup/pod/a/memory.max", "max\n");
  EXPECT_EQ(unused_memory(folder_), 520 * 1024);
  put("sys/fs/cgroup/pod/memory.max", "9000\n");
  put("sys/fs/cgroup/pod/memory.current", "8000\n");
  put("sys/fs/cgroup/pod/memory.stat", "anon 7000\ninactive_file 300\nactive_file 400\n");
  EXPECT_EQ(unused_memory(folder_), 1700 + 20 * 1024);
  put("sys/fs/cgroup/pod/memory.swap.max", "0\n");
  EXPECT_EQ(unused_memory(folder_), 1700);
  put("sys/fs/cgroup/pod/memory.current", "9900\n");
  EXPECT_EQ(unused_memory(folder_), 0);

  put("proc/self/mountinfo",
      "31 30 0:27 /box /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n");
  put("proc/self/cgroup", "4:memory:/box\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "4000\n");
  put("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "6000\n");
  put("sys/fs/cgroup/memory/memory.memsw.usage_in_bytes", "4500\n");
  put("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 200\n");
  EXPECT_EQ(unused_memory(folder_), 1700);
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
