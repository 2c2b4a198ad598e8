/* Stands in for /dev/rknpu under qemu: it reports versions, allocates memory and ignores jobs.
 * Preload it. NPU_HARDWARE is the hardware version to report.
 */
#define _GNU_SOURCE
#include <ctype.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ACTION, SUBMIT, CREATE };
enum { HARDWARE_VERSION, DRIVER_VERSION };

typedef struct {
    uint32_t handle, flags;
    uint64_t size, object, device_address;
} memory;

/* librknnmrt.so is built for uClibc, whose tables of characters these stand for. */
static uint16_t classes[384];
static int16_t lower[384];
const uint16_t *__ctype_b = classes + 128;
const int16_t *__ctype_tolower = lower + 128;

__attribute__((constructor)) static void fill_tables(void)
{
    for (int c = 0; c < 128; c++) {
        classes[c + 128] = (isdigit(c) ? 1 << 3 : 0) | (isspace(c) ? 1 << 5 : 0);
        lower[c + 128] = (int16_t)tolower(c);
    }
}

int open(const char *path, int flags, ...)
{
    va_list more;
    va_start(more, flags);
    int mode = va_arg(more, int);
    va_end(more);
    return syscall(SYS_openat, AT_FDCWD, strcmp(path, "/dev/rknpu") ? path : "/dev/null", flags,
                   mode);
}

int ioctl(int file, unsigned long request, ...)
{
    static uint64_t next_address = 0x10000000;
    va_list more;
    va_start(more, request);
    uint32_t *words = va_arg(more, uint32_t *);
    va_end(more);
    if (_IOC_TYPE(request) != 'r' && _IOC_TYPE(request) != 'b') /* 'b' syncs a DMA buffer. */
        return syscall(SYS_ioctl, file, request, words);
    if (_IOC_TYPE(request) == 'b')
        return 0;
    if (_IOC_NR(request) == ACTION) {
        uint32_t hardware = strtoul(getenv("NPU_HARDWARE"), NULL, 0);
        words[1] = words[0] == HARDWARE_VERSION ? hardware : words[0] == DRIVER_VERSION ? 908 : 0;
    } else if (_IOC_NR(request) == SUBMIT) {
        words[4] = words[3]; /* Every task is done. */
    } else if (_IOC_NR(request) == CREATE) {
        memory *made = (memory *)words;
        made->size = (made->size + 4095) / 4096 * 4096;
        made->handle = memfd_create("npu", 0);
        made->object = made->device_address = __sync_fetch_and_add(&next_address, made->size);
        return ftruncate(made->handle, made->size);
    }
    return 0;
}
