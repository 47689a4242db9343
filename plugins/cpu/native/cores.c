// Counts the cores that are worth a thread. Stealing evens out fast and slow ones, but every op
// waits for the slowest core's last task, so those that are far slower than the best are left out.
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
#else
#include <sched.h>
#include <unistd.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

#undef MIN
#undef MAX
#include "platform.h"

#if defined(__linux__)
enum { PATH_BYTES = 4096 };

// The first two numbers of a file, or fewer: returns how many.
static int read_numbers(const char *folder, const char *name, long numbers[2]) {
    char path[2 * PATH_BYTES];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    int count = fscanf(file, "%ld %ld", &numbers[0], &numbers[1]);
    fclose(file);
    return count;
}

// The tightest quota from a control group up to its mount, in whole cores. Rounding up would make
// spinning threads use up the quota and stall.
static long quota_cores(const char *root, const char *mount, const char *group, long cores) {
    char folder[PATH_BYTES];
    int top = snprintf(folder, sizeof folder, "%s%s", root, mount);
    snprintf(folder, sizeof folder, "%s%s%s/", root, mount, group);
    for (char *end; (end = strrchr(folder, '/')) && end - folder >= top;) {
        *end = 0;
        long limit[3];
        bool found = read_numbers(folder, "cpu.max", limit) == 2 ||
                     (read_numbers(folder, "cpu.cfs_quota_us", limit) == 1 &&
                      read_numbers(folder, "cpu.cfs_period_us", limit + 1) == 1);
        if (found && limit[0] > 0 && limit[1] > 0) cores = MIN(cores, limit[0] / limit[1]);
    }
    return cores;
}

static long cpu_number(const char *root, int cpu, const char *name, long otherwise) {
    char folder[PATH_BYTES];
    snprintf(folder, sizeof folder, "%s/sys/devices/system/cpu/cpu%d", root, cpu);
    long numbers[2] = {otherwise};
    read_numbers(folder, name, numbers);
    return numbers[0];
}

// Removes those whose number in this file is at most half of the largest.
static void keep_strong(const char *root, const char *name, cpu_set_t *cpus) {
    long numbers[CPU_SETSIZE], largest = 0;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        numbers[cpu] = CPU_ISSET(cpu, cpus) ? cpu_number(root, cpu, name, 0) : 0;
        largest = MAX(largest, numbers[cpu]);
    }
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (largest > 0 && numbers[cpu] <= largest / 2) CPU_CLR(cpu, cpus);
}

static long physical_cores(const char *root) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return sysconf(_SC_NPROCESSORS_ONLN);
    keep_strong(root, "cpu_capacity", &allowed);
    // Intel's low-power cores lack this cache. Their capacity may be the same as the others'.
    keep_strong(root, "cache/index3/level", &allowed);
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed))
            CPU_SET(cpu_number(root, cpu, "topology/thread_siblings_list", cpu), &cores);
    return CPU_COUNT(&cores);
}

int32_t ggplug_usable_cores(const char *root) {
    long cores = physical_cores(root);
    char line[PATH_BYTES];
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *groups = fopen(line, "r");
    // A line is "0::GROUP" in version 2, and "N:cpu,cpuacct:GROUP" in version 1.
    while (groups && fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = 0;
        char *group = strchr(line, '/');
        if (group && strstr(line, "::/")) cores = quota_cores(root, "/sys/fs/cgroup", group, cores);
        if (group && (strstr(line, ":cpu,") || strstr(line, "cpu:/")))
            cores = quota_cores(root, "/sys/fs/cgroup/cpu", group, cores);
    }
    if (groups) fclose(groups);
    return MAX(cores, 1);
}
#elif defined(__APPLE__)
// The first level is not the only fast one: an M5 Pro has "Super" and "Performance" cores.
int32_t ggplug_usable_cores(const char *root) {
    int32_t cores = 0;
    for (int level = 0; level < system_number("hw.nperflevels"); level++) {
        char key[64], name[64] = "Efficiency";
        size_t size = sizeof name - 1;
        snprintf(key, sizeof key, "hw.perflevel%d.name", level);
        sysctlbyname(key, name, &size, NULL, 0);
        snprintf(key, sizeof key, "hw.perflevel%d.physicalcpu", level);
        if (level == 0 || strcmp(name, "Efficiency")) cores += system_number(key);
    }
    return cores ? cores : MAX(system_number("hw.physicalcpu"), 1);
}
#elif defined(_WIN32)
int32_t ggplug_usable_cores(const char *root) {
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION entries[512], *it;
    DWORD bytes = sizeof entries;
    DWORD_PTR allowed, all, cached = 0;
    if (!GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) ||
        !GetLogicalProcessorInformation(entries, &bytes))
        return 1;
    // The mask is empty once some thread has been moved to another group of 64 processors.
    if (!allowed) allowed = ~(DWORD_PTR)0;
    // Intel's low-power cores lack the third level of cache.
    for (it = entries; it < entries + bytes / sizeof *it; it++)
        if (it->Relationship == RelationCache && it->Cache.Level == 3) cached |= it->ProcessorMask;
    if (allowed & cached) allowed &= cached;
    int32_t cores = 0;
    for (it = entries; it < entries + bytes / sizeof *it; it++)
        cores += it->Relationship == RelationProcessorCore && (it->ProcessorMask & allowed);
    return MAX(cores, 1);
}
#else
int32_t ggplug_usable_cores(const char *root) { return MAX(sysconf(_SC_NPROCESSORS_ONLN), 1); }
#endif
