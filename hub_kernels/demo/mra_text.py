"""What the MRA demo's models read: a passage of over 512 tokens, then a sentence with a gap."""

MASK = "<mask>"
PROMPT = f"The capital of France is {MASK}."
PASSAGE = """\
A river begins as rain or snow that falls on high ground. Some of the water sinks into the soil, and the rest runs \
downhill in small streams. Where two streams meet they form a larger one, and after many such meetings the water is \
deep enough to carry a boat. In the mountains the river is cold and fast. It rolls stones along its bed and slowly \
cuts a narrow valley into the rock. Further down, the land is flatter and the current is weaker, so the river drops \
the sand and mud that it has carried from the hills. Every few years it rises over its banks and covers the fields on \
both sides. These floods can destroy houses and roads, but they also leave behind some of the best soil in the world.

For this reason, many of the first cities were built beside rivers. Farmers dug canals to bring water to their crops \
during the dry season, and they stored the extra grain for bad years. Because not everyone had to work in the fields, \
some people became builders, traders, soldiers or priests. They needed a way to remember who had paid their taxes and \
who had not, and so they began to keep written records. The river was also the easiest way to travel. A single boat \
could carry more than a hundred horses could, and it did not have to be fed. Towns grew up wherever the water was \
shallow enough to cross or narrow enough for a bridge, and some of those towns are now the capitals of large countries.

In the nineteenth century, factories were built along the banks, first to use the power of the water and later to get \
rid of their waste. The population of the cities grew very quickly, and there were no laws to protect the water that \
people drank. Thousands died of disease before doctors understood the cause. In some places the smell was so bad in \
summer that the windows had to be kept closed all day. The fish disappeared, and so did the birds that had lived on \
them. Governments finally agreed to spend money on pipes and treatment plants, but it took more than a hundred years \
for the damage to be repaired.

Today many of these rivers are cleaner than they have been for generations. Salmon have returned from the sea to lay \
their eggs, and on hot days children swim where their grandparents would never have dared to go. Old dams are being \
removed, and engineers have learned that it is often cheaper to give a river more room than to build a higher wall. \
New problems have taken the place of the old ones, however. As the climate gets warmer, there is less snow in the \
mountains, and the water arrives at the wrong time of the year. Countries that share a river must decide how much each \
of them is allowed to take, and they do not always agree on the answer.

"""
