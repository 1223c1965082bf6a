/* Makes soft-RoCE report a queue pair's last work request once, as the InfiniBand specification
 * asks. It repeats the report, and UCX 1.22 then frees the queue pair twice. */

#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>

/* Soft-RoCE takes its numbers in turn, and a test's process has one device. */
static char reported[1 << 24];

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    /* UCX loads the library privately, so RTLD_NEXT would miss it. */
    void *verbs = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
    __typeof__(ibv_get_async_event) *get = dlsym(verbs, "ibv_get_async_event");
    __typeof__(ibv_ack_async_event) *acknowledge = dlsym(verbs, "ibv_ack_async_event");

    int result = get(context, event);
    if (result != 0 || event->event_type != IBV_EVENT_QP_LAST_WQE_REACHED)
        return result;
    if (!reported[event->element.qp->qp_num]) {
        reported[event->element.qp->qp_num] = 1;
        return 0;
    }
    acknowledge(event);
    errno = EAGAIN;
    return -1;
}
