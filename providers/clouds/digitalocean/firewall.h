/*
 * firewall.h - a cluster's firewall in one region.
 *
 * 1. It covers a tag that each Droplet has from birth, so none is ever open. The tag also tells the
 *    region, which a firewall does not have.
 * 2. The vendor has no protocol "all". That is one rule each for TCP, UDP and ICMP.
 */
#pragma once

#include "providers/clouds/rest/rest.h"

void digitalocean_firewall_read(struct side *side, json_object *item);
/* Two stages of CLOUD_PREPARE, in order. */
bool digitalocean_firewall_tag_need(struct cloud_call *call, struct error *err);
bool digitalocean_firewall_need(struct cloud_call *call, struct error *err);
/* The tag that the firewall of this name covers. The caller frees it. */
char *digitalocean_firewall_tag(const struct cloud_call *call, const char *name);
