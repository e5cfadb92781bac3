/* A stand-in for libnvidia-ml.so.1, for the real Python bindings to load. tests/support/nvml.py builds and steers it.
 *
 * Every call reads the file that STAND_IN_NVML names. Its lines are `GPU KEY VALUE`, with GPU -1 for the driver,
 * and the last line for a key wins. Every `xid` line is one event. The key `error`, or `error.KEY` for one call,
 * gives the code to return; BLOCK instead holds the call until a later line says otherwise.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10, BLOCK = -1 };
enum { DRIVER = -1, MAX_GPUS = 16, MIG = 64, TEXT = 96, XID_EVENT = 8, SUPPORTED_EVENTS = 0xb };
typedef unsigned long long u64;
typedef intptr_t device; /* the index plus one; MIG more for that GPU's slice */

/* The value of the nth line for a key, or of the last if nth is 0. Returns the number of such lines. */
static int lookup(int gpu, const char *key, int nth, char *value) {
    FILE *file = fopen(getenv("STAND_IN_NVML"), "re");
    char line[256], name[TEXT], text[TEXT];
    int at, count = 0;
    while (file && fgets(line, sizeof line, file))
        if (sscanf(line, "%d %95s %95[^\n]", &at, name, text) == 3 && at == gpu && !strcmp(name, key))
            if (++count == nth || !nth) strcpy(value, text);
    if (file) fclose(file);
    return count;
}

static long long number(int gpu, const char *key) {
    char value[TEXT] = "0";
    lookup(gpu, key, 0, value);
    return atoll(value);
}

static int get_text(device handle, const char *key, char *value) {
    char own[TEXT];
    int gpu = handle - 1, code;
    snprintf(own, sizeof own, "error.%s", key);
    while ((code = number(gpu, own) ?: number(gpu, "error")) == BLOCK) usleep(10000);
    return code ?: lookup(gpu, key, 0, value) ? OK : NOT_SUPPORTED;
}

#define GET(handle, key, target) \
    ({ char value[TEXT]; int code = get_text(handle, key, value); if (!code) target = atoll(value); code; })

int nvmlInitWithFlags(unsigned flags) { unsigned count; return GET(DRIVER + 1, "count", count); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { return GET(DRIVER + 1, "count", *count); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *handle) {
    char uuid[TEXT];
    return get_text(*handle = index + 1, "uuid", uuid);
}
int nvmlDeviceGetUUID(device d, char *uuid, unsigned size) { return get_text(d % MIG, d > MIG ? "mig" : "uuid", uuid); }
int nvmlDeviceGetName(device d, char *name, unsigned size) { return get_text(d, "name", name); }
int nvmlDeviceGetMaxMigDeviceCount(device d, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(device d, unsigned slot, device *handle) {
    char uuid[TEXT];
    *handle = d + MIG;
    return slot || get_text(d, "mig", uuid) ? NOT_FOUND : OK;
}

int nvmlDeviceGetUtilizationRates(device d, unsigned *rates) {
    return GET(d, "utilisation", rates[0]) ?: GET(d, "memory_utilisation", rates[1]);
}
int nvmlDeviceGetMemoryInfo(device d, u64 *memory) {
    return GET(d, "memory_total", memory[0]) ?: GET(d, "memory_used", memory[2]);
}
int nvmlDeviceGetPowerUsage(device d, unsigned *out) { return GET(d, "milliwatts", *out); }
int nvmlDeviceGetTotalEnergyConsumption(device d, u64 *out) { return GET(d, "millijoules", *out); }
/* As in older drivers, there is no nvmlDeviceGetTemperatureV. */
int nvmlDeviceGetTemperature(device d, unsigned sensor, unsigned *out) { return GET(d, "celsius", *out); }
int nvmlDeviceGetClockInfo(device d, unsigned kind, unsigned *out) { return kind == 1 ? GET(d, "mhz", *out) : INVALID; }
int nvmlDeviceGetMaxClockInfo(device d, unsigned kind, unsigned *out) { return GET(d, "max_mhz", *out); }
int nvmlDeviceGetCurrentClocksEventReasons(device d, u64 *out) { return GET(d, "reasons", *out); }
int nvmlDeviceGetTotalEccErrors(device d, unsigned kind, unsigned lifetime, u64 *out) {
    return lifetime ? INVALID : GET(d, kind ? "ecc_uncorrected" : "ecc_corrected", *out);
}
int nvmlDeviceGetRemappedRows(device d, unsigned *corrected, unsigned *other, unsigned *pending, unsigned *failed) {
    *other = 0;
    return GET(d, "rows", *corrected) ?: GET(d, "remap_pending", *pending) ?: GET(d, "remap_failed", *failed);
}
int nvmlDeviceGetNvLinkState(device d, unsigned link, unsigned *active) {
    unsigned links;
    int code = GET(d, "nvlinks", links);
    *active = link >= number(d - 1, "nvlinks_down");
    return code ?: link < links ? OK : INVALID;
}

struct fabric { unsigned char cluster[16]; unsigned status, clique, state; };
int nvmlDeviceGetGpuFabricInfo(device d, struct fabric *f) {
    return GET(d, "fabric_state", f->state) ?: GET(d, "fabric_cluster", f->cluster[0]) ?: GET(d, "fabric_clique", f->clique);
}

struct field { unsigned id, scope; int64_t time, latency; unsigned type, code; union { unsigned ui; u64 ull; }; };
int nvmlDeviceGetFieldValues(device d, int count, struct field *fields) {
    for (struct field *f = fields; f < fields + count; f++) {
        f->ull = ~0ULL;
        f->type = f->id == 230 ? 1 : 3;
        const char *counter = f->id == 52 ? "replays" : f->id == 161 ? "link_replays" : "unsupported";
        f->code = f->id == 230 ? GET(d, "recovery", f->ui) : GET(d, counter, f->ull);
    }
    return OK;
}

struct gpm { unsigned version, count; device *first, *second; struct { unsigned id, code; double value; } metric; };
int nvmlGpmQueryDeviceSupport(device d, unsigned *support) { unsigned x; support[1] = !GET(d, "tensor", x); return OK; }
int nvmlGpmSampleAlloc(device **sample) { *sample = calloc(1, sizeof(device)); return OK; }
int nvmlGpmSampleFree(device *sample) { free(sample); return OK; }
int nvmlGpmSampleGet(device d, device *sample) { *sample = d; return OK; }
int nvmlGpmMetricsGet(struct gpm *get) {
    if (get->version != 1 || get->first == get->second || *get->first != *get->second) return INVALID;
    get->metric.code = get->metric.id == 5 ? GET(*get->first, "tensor", get->metric.value) : NOT_SUPPORTED;
    return OK;
}

struct set { volatile int registered[MAX_GPUS], delivered[MAX_GPUS]; };
struct event { device handle; u64 type, data; unsigned instance, compute_instance; };
int nvmlEventSetCreate(struct set **set) { *set = calloc(1, sizeof **set); return OK; }
int nvmlDeviceGetSupportedEventTypes(device d, u64 *types) { *types = SUPPORTED_EVENTS; return OK; }
int nvmlDeviceRegisterEvents(device d, u64 types, struct set *set) {
    char xid[TEXT];
    if (types & ~SUPPORTED_EVENTS) return NOT_SUPPORTED;
    set->delivered[d - 1] = lookup(d - 1, "xid", 0, xid);
    set->registered[d - 1] = types & XID_EVENT;
    return OK;
}
int nvmlEventSetWait_v2(struct set *set, struct event *event, unsigned milliseconds) {
    char xid[TEXT];
    for (unsigned waited = 0; waited < milliseconds; waited += 20, usleep(20000))
        for (int gpu = 0; gpu < MAX_GPUS; gpu++)
            if (set->registered[gpu] && lookup(gpu, "xid", set->delivered[gpu] + 1, xid) > set->delivered[gpu]) {
                set->delivered[gpu]++;
                *event = (struct event){gpu + 1, XID_EVENT, atoll(xid), ~0U, ~0U};
                return OK;
            }
    return TIMEOUT;
}
